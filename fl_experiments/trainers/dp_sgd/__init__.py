"""`privacy=example`: every fit becomes DP-SGD and is charged, and every other way to a client's rows is closed."""
