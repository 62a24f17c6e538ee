# As scheduler=exponential.
defaults: [/scheduler/exponential@_here_]
