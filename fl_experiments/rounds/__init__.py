"""The run loop, the exchange, and the trainers that advance a model round by round."""
