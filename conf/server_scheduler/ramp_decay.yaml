# As scheduler=ramp_decay.
defaults: [/scheduler/ramp_decay@_here_]
