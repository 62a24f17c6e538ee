# As scheduler=warmup_cosine.
defaults: [/scheduler/warmup_cosine@_here_]
