"""Ctrl-C while a command is still loading ends it without a traceback."""

import os
import signal

import pytest

from fl_experiments.errors import exit_code
from tests.helpers import ROOT, spawned

LIBRARY = """
import signal

try:
    signal.raise_signal(signal.SIGINT)
except KeyboardInterrupt as error:  # as NumPy's and torch's compiled parts do
    raise ImportError("The library is broken.") from error
"""


@pytest.mark.parametrize(
    ("module", "arguments"),
    [("", []), (".preview", []), (".predict", ["run", "file.csv"]), (".report", ["runs"])],
)
def test_ctrl_c_in_a_librarys_import_ends_a_command_quietly(module, arguments, tmp_path):
    for library in ("hydra", "omegaconf", "numpy"):
        (tmp_path / f"{library}.py").write_text(LIBRARY)  # the working folder comes first on the import path
    ended = spawned(
        *arguments,
        module=f"fl_experiments{module}",
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a job in the background would ignore it
    )
    assert (ended.returncode, ended.stderr) == (130, "")


def test_ctrl_c_elsewhere_lets_a_command_clean_up():
    cleaned = []

    def command():
        try:
            signal.raise_signal(signal.SIGINT)
        finally:
            cleaned.append(True)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert exit_code(command) == 130
        assert cleaned
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)
