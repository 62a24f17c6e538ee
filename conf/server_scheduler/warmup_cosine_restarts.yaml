# As scheduler=warmup_cosine_restarts.
defaults: [/scheduler/warmup_cosine_restarts@_here_]
