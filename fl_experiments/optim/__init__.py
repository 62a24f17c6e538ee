"""Learning-rate schedules, parameter groups, and the optimizers that torch lacks."""
