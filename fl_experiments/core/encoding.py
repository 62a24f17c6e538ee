"""The encoding of a user's text file, for data and configs alike."""

import math


def detect_encoding(content: bytes | bytearray) -> str:
    """UTF-8 where the bytes are valid as such, or where nothing else fits; else UTF-16, UTF-32 or Windows-1252."""
    from charset_normalizer import from_bytes  # late, since many commands read no file of the user's

    is_wide = 0 in content  # Almost any bytes are valid UTF-16, but only true UTF-16 or UTF-32 has zeros among them.
    allowed = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32"] if is_wide else ["utf_8", "cp1252"]
    # Tables of symbols and numbers look untidy to the library. That must not rule out an encoding, nor outrank UTF-8.
    matches = from_bytes(bytes(content), cp_isolation=allowed, threshold=math.inf)
    found = [each.encoding for each in matches]
    return found[0] if found and (is_wide or "utf_8" not in found) else "utf-8"
