"""Simulated time: the clients' speeds, bandwidths and availability, and how long rounds and jobs take."""
