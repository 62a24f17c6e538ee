"""The way of an upload: compression, privacy, a reducer."""
