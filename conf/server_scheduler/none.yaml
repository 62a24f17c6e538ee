# As scheduler=none.
defaults: [/scheduler/none@_here_]
