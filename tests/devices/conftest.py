"""The files `check_*.py` need an accelerator. FL_EXPERIMENTS_TEST_DEVICE names it: `cuda`, or `standin`.

Without one, `test_standin.py` runs them all on the stand-in, in one other process.
"""

import pytest

from tests.helpers import DEVICE


def pytest_collect_file(file_path, parent):
    is_named = parent.session.isinitpath(file_path)  # pytest collects such a file itself
    if DEVICE != "cpu" and file_path.match("check_*.py") and not is_named:
        return pytest.Module.from_parent(parent, path=file_path)
    return None
