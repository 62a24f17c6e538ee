# As scheduler=regime.
defaults: [/scheduler/regime@_here_]
