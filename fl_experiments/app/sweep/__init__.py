"""A sweep's grid of jobs, and the ways to run them."""
