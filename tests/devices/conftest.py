"""The files `check_*.py` need an accelerator. FL_EXPERIMENTS_TEST_DEVICE names it: `cuda`, or `standin`.

Without one, `test_standin.py` runs them all on the stand-in, in one other process.
"""

import pytest
import torch

from fl_experiments.engines import choice, machine, timing
from tests.devices import accelerator
from tests.helpers import DEVICE


@pytest.fixture(autouse=True)
def fresh_device(monkeypatch):
    """A check leaves no switch, timing or failed assert to the next. Unless it asks, no timing chooses its engine."""
    monkeypatch.setattr(choice, "FEWEST_TIMED_PRODUCTS", float("inf"))
    with machine.preserve_global_state():
        torch.manual_seed(0)
        yield
        if accelerator.is_standin:
            accelerator.standin.backend.is_lost = False
    timing._verdicts.clear()


def pytest_collect_file(file_path, parent):
    is_named = parent.session.isinitpath(file_path)  # pytest collects such a file itself
    if DEVICE != "cpu" and file_path.match("check_*.py") and not is_named:
        return pytest.Module.from_parent(parent, path=file_path)
    return None
