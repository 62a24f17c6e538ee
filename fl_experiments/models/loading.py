"""Loads Hugging Face models quietly, and without running code from the hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import torch

from fl_experiments.errors import InputError

_DEFAULT_KERNELS = {"attn_implementation": None, "experts_implementation": None}
"""These override any kernel from the hub that a model's config.json names."""


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hide transformers' warnings and progress bars while this is open, and restore those settings afterwards."""
    from huggingface_hub import utils as hub
    from transformers import logging as settings

    verbosity = settings.get_verbosity()
    had_bars = settings.is_progress_bar_enabled()
    hub_had_bars = not hub.are_progress_bars_disabled()
    settings.set_verbosity_error()
    if had_bars:
        settings.disable_progress_bar()  # the hub's too
    try:
        yield
    finally:
        settings.set_verbosity(verbosity)
        if had_bars:
            settings.enable_progress_bar()
            if not hub_had_bars:
                hub.disable_progress_bars()


def load_net(auto_class: str, name: str | Path, **settings: Any) -> tuple[Any, set[str]]:
    """A model on the CPU, and the names of its tensors that the files lack, which are newly initialised.

    transformers calls the compiled code that it downloads "kernels". It fetches them by default on a GPU, when a
    model's config.json names one, and in the constructors of a few models, such as RWKV. All three are turned off.
    """
    import transformers

    with _without_hub_code():
        settings |= _timm_settings(auto_class, name)
        net, report = getattr(transformers, auto_class).from_pretrained(
            name, trust_remote_code=False, output_loading_info=True, use_kernels=False, **_DEFAULT_KERNELS, **settings
        )
    if getattr(net, "is_quantized", False):
        raise InputError(f"{name} is quantised, so it cannot train here. Set model.name to its unquantised version.")
    resized = [entry[0] for entry in report["mismatched_keys"]]
    return net, {*report["missing_keys"], *resized}


def random_net(auto_class: str, name: str, **settings: Any) -> Any:
    """A model with the architecture of the named one, and random weights."""
    import transformers

    with _without_hub_code():
        settings |= _timm_settings(auto_class, name)
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False, **settings)
        build = getattr(transformers, auto_class).from_config
        net = build(config, trust_remote_code=False, dtype=torch.float32, **_DEFAULT_KERNELS)
        return with_timms_weights(net)


def with_timms_weights(net: Any) -> Any:
    """The untrained model, with timm's initialisation if it is timm's. transformers replaces that by its own."""
    if hasattr(net, "timm_model"):
        import timm

        settings = net.config.model_args or {}
        net.timm_model = timm.create_model(net.config.architecture, num_classes=net.config.num_labels, **settings)
    return net


def _timm_settings(auto_class: str, name: str | Path) -> dict[str, Any]:
    """timm may save the number of classes among a model's arguments, and transformers would then pass it twice."""
    import transformers

    if auto_class != "AutoModelForImageClassification":
        return {}
    config, _ = transformers.PreTrainedConfig.get_config_dict(name)
    arguments = config.get("model_args") or {}
    if arguments.get("num_classes") is None:
        return {}
    del arguments["num_classes"]
    return {"model_args": arguments}


def labels_of(name: str) -> list[str]:
    """The names of the outputs of a model's own head, as its config has them."""
    import transformers

    with quiet_transformers():
        labels = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False).id2label or {}
    return [str(labels[number]) for number in sorted(labels)]


def revision_of(name: str) -> str | None:
    """The commit on the hub of a model that has just been loaded, which names its folder in the cache."""
    from huggingface_hub import try_to_load_from_cache

    if Path(name).exists():
        return None
    cached = try_to_load_from_cache(name, "config.json")
    return Path(cached).parent.name if isinstance(cached, str) else None


@contextmanager
def _without_hub_code() -> Iterator[None]:
    """Quiet transformers, and make its attempts to download a kernel fail."""
    from transformers.integrations import hub_kernels

    original = getattr(hub_kernels, "get_kernel", None)
    hub_kernels.get_kernel = _no_kernel
    try:
        with quiet_transformers():
            yield
    finally:
        if original is None:
            del hub_kernels.get_kernel
        else:
            hub_kernels.get_kernel = original


def _no_kernel(name: str, *_: Any, **__: Any) -> NoReturn:
    raise FileNotFoundError(f"The kernel {name} is code from the hub, which is never run.")
