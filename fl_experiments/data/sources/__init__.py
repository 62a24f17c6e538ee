"""One module per option of the `data` group."""
