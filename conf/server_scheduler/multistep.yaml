# As scheduler=multistep.
defaults: [/scheduler/multistep@_here_]
