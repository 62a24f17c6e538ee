"""Image files and their folders."""
