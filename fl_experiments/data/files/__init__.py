"""Readers of the files that users have. Each kind of file has its folder, and what they share stands here."""
