"""What acts on every exchange: privacy, attacks and defences, compression, time and the count of bytes."""
