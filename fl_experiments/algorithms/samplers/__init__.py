"""Rules for choosing the clients of a round."""
