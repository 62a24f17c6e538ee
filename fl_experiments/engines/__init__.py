"""Local training as requests, and the engines that carry them out."""
