"""The run loop, and the trainers that it advances."""
