"""`privacy=example`: DP-SGD at the clients, and each client's account."""
