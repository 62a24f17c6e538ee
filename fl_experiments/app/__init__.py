"""The command line, configs and sweeps: the only code that knows Hydra."""
