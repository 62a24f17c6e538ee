"""Loads Hugging Face models quietly, and without running code from the hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn
from unittest.mock import patch

from fl_experiments.errors import InputError


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hide transformers' warnings and progress bars during the block. They are settings of the whole process."""
    from huggingface_hub import utils as hub
    from transformers import logging as settings

    verbosity, had_bars = settings.get_verbosity(), settings.is_progress_bar_enabled()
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
    from transformers.integrations import hub_kernels

    only_torch = {"use_kernels": False, "attn_implementation": None, "experts_implementation": None}
    with quiet_transformers(), patch.object(hub_kernels, "get_kernel", _no_kernel, create=True):
        net, found = getattr(transformers, auto_class).from_pretrained(
            name, trust_remote_code=False, output_loading_info=True, **only_torch, **settings
        )
    if getattr(net, "is_quantized", False):
        raise InputError(f"{name} is quantised, so it cannot train here. Set model.name to its unquantised version.")
    return net, {*found["missing_keys"], *(entry[0] for entry in found["mismatched_keys"])}


def _no_kernel(name: str, *_: Any, **__: Any) -> NoReturn:
    raise FileNotFoundError(f"The kernel {name} is code from the hub, which is never run.")
