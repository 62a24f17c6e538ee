"""The data types that all other packages share. Nothing here imports from them."""
