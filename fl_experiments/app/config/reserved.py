"""The config files that were built in from the first release on.

A user's file must not take one of these names. Any name that was added later may be older in a user's folder than
here, so there the user's file wins. For that reason this list never grows.
"""

_NAMES = {
    "": "config",
    "aggregator": "krum mean median trimmed_mean",
    "algo": ("apfl centralized dga ditto fedavg fedbn feddyn fedlabels fednova fedper fedprox local moon scaffold"),
    "compression": "none quantize top_k",
    "data": (
        "_columns _layout _splitting _tokens arrays cifar10 cifar100 digits fashion_mnist "
        "flamby_heart hf images leaf mnist sequences synthetic table text"
    ),
    "device": "_machine auto cpu cuda mps",
    "engine": "auto loop stacked",
    "experiment": (
        "activity banking77 centralized fedlabels_fashion fedprox_synthetic flamby_heart "
        "full_server lora masked_lm niid_bench shakespeare sweep_mu sweep_regimes sweep_temperature"
    ),
    "hydra/launcher": "packed",
    "loss": "auto bce bce_with_logits cross_entropy kl l1 mse nll",
    "model": ("_pretrained cnn hf_causal_lm hf_classifier hf_masked_lm lenet linear lstm lstm_lm mlp resnet18"),
    "optimizer": "adadelta adagrad adam adamax adamw rmsprop sgd",
    "partition": "auto dirichlet iid natural quantity shards",
    "privacy": "_gaussian central local none",
    "sampler": "poisson uniform",
    "scheduler": (
        "exponential multistep none plateau ramp_decay regime regime_drops regime_steady "
        "regime_warm step warmup_constant warmup_cosine warmup_cosine_restarts warmup_linear "
        "warmup_polynomial"
    ),
    "server_optimizer": "adadelta adagrad adam adamax adamw fedadagrad fedadam fedyogi rmsprop sgd",
    "server_scheduler": (
        "exponential multistep none plateau ramp_decay regime step warmup_constant warmup_cosine "
        "warmup_cosine_restarts warmup_linear warmup_polynomial"
    ),
    "task": "auto",
}
RESERVED = frozenset(f"{group}/{name}.yaml".lstrip("/") for group, names in _NAMES.items() for name in names.split())
