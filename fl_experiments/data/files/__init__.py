"""Readers of the files that users have. Each kind of file has a subpackage, and the shared code is here."""
