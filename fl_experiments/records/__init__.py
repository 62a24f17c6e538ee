"""The run folder, and reports over many of them."""
