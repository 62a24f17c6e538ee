# As scheduler=plateau.
defaults: [/scheduler/plateau@_here_]
