# As scheduler=warmup_polynomial.
defaults: [/scheduler/warmup_polynomial@_here_]
