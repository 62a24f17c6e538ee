"""The reference engine: any module, one client at a time."""
