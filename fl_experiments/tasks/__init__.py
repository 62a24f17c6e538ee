"""Tasks with their losses and metrics, and the `TrainingContext` that all requests share."""
