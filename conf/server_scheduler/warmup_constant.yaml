# As scheduler=warmup_constant.
defaults: [/scheduler/warmup_constant@_here_]
