"""The stacked engine: many clients as one computation."""
