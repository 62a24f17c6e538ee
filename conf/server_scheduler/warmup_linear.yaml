# As scheduler=warmup_linear.
defaults: [/scheduler/warmup_linear@_here_]
