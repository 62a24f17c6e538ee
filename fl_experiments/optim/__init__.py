"""What torch and transformers lack: regimes, parameter groups, server optimizers."""
