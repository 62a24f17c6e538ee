# As scheduler=step.
defaults: [/scheduler/step@_here_]
