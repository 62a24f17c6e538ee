"""Methods whose messages take other ways than to one server and back."""
