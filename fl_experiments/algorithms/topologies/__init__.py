"""Methods with other links than those between one server and its clients."""
