import gc
import logging
import os
import pickle
from functools import cache

import hydra.version
import pytest
from hydra.core import default_element
from hypothesis import settings

os.environ["OMP_NUM_THREADS"] = "1"  # the tests run side by side, and so do the processes that they start
# Trackers are tested locally and offline. These must be set before their libraries are imported.
os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", DO_NOT_TRACK="true")
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
os.environ.pop("MLFLOW_TRACKING_URI", None)
os.environ["NUMBA_BOUNDSCHECK"] = "1"
gc.set_threshold(50_000)  # composing a config makes many small objects, and collecting them took a fifth of the time
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


# Hydra asks the same two questions hundreds of times for each config, which is a third of the time of composing it.
hydra.version._get_version = cache(hydra.version._get_version)
default_element.AnyNode = cache(default_element.AnyNode)


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """What has lived so far is mostly imported libraries, and each full collection would search them again."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def no_waiting_for_the_disk():
    """Flushing guards against a power cut, which no test has. What a killed process wrote is kept without it."""
    os.fsync = lambda descriptor: None


@pytest.fixture(scope="session", autouse=True)
def each_picture_once():
    """Hundreds of runs have the same split, and would each draw it."""
    from fl_experiments.app.run import execution

    draw = execution.partition_png
    drawn = cache(lambda arguments: draw(*pickle.loads(arguments)))
    execution.partition_png = lambda *arguments: drawn(pickle.dumps(arguments))


@pytest.fixture(autouse=True)
def default_log_level():
    """A command lowers the level for the rest of its process, which would change what a later test's caplog sees."""
    logging.getLogger("fl_experiments").setLevel(logging.NOTSET)


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Decoded images must not land in the cache of whoever runs the tests."""
    os.environ["FL_EXPERIMENTS_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def plain_models_need_no_proof():
    """The proof that a model may be stacked is most of a trainer's building time, so plain models go without it."""
    from fl_experiments.engines import choice
    from tests.engines.plain_models import programs_without_needless_proof

    choice.proven_programs = programs_without_needless_proof


@pytest.fixture
def real_proof(monkeypatch):
    """Prove every model, as the product does. For tests of the proof, or of what it costs or changes."""
    from fl_experiments.engines import choice
    from fl_experiments.engines.stacked.trial import proven_programs

    monkeypatch.setattr(choice, "proven_programs", proven_programs)


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs the command line in an empty working folder, and gives its exit code, output and error output."""
    from fl_experiments.app.cli import main

    monkeypatch.chdir(tmp_path)
    # Hydra's logging closes every handler of the process, and one of a library's would close pytest's stream.
    monkeypatch.setattr(logging, "shutdown", lambda *_: None)

    def run(*arguments, main=main):
        capsys.readouterr()
        words = [word for each in arguments for word in (each.split() if isinstance(each, str) else map(str, each))]
        return main(words), *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def verses(tmp_path_factory):
    """The overrides for a small text table with four clients."""
    words = ["to be", "or not", "that is", "the question", "a b c"]
    lines = [f"r{n % 4},{words[n % 5]} {words[n * n % 3]}{'!' * (n % 3)},{'xy'[n % 5 > 1]}" for n in range(60)]
    path = tmp_path_factory.mktemp("verses") / "verses.csv"
    path.write_text("\n".join(["role,text,kind", *lines]) + "\n")
    return f"data=text data.path={path} data.client=role data.text=text"


@pytest.fixture(scope="session")
def sensors(tmp_path_factory):
    """The overrides for sequences of uneven length with a label for each step. Some lengths are multiples of 4."""
    import numpy as np

    rng, lines = np.random.default_rng(0), ["trial,a,b,state"]
    for trial, length in enumerate([1, 4, 8, 5, 11, 3, 8, 7, 12, 2, 6, 9, 4, 10, 5, 7]):
        lines += [f"t{trial},{a:.3f},{b:.3f},{'xyz'[int(a > 0) + int(b > 1)]}" for a, b in rng.normal(size=(length, 2))]
    path = tmp_path_factory.mktemp("sensors") / "sensors.csv"
    path.write_text("\n".join(lines) + "\n")
    return f"data=sequences data.path={path} data.sequence=trial data.label=state model.hidden=[5] partition.clients=2"


@pytest.fixture(scope="module")
def without_drawing():
    """Drawing a sweep's figures and its page takes longer than small jobs do. tests/records checks both."""
    from fl_experiments.records.report import ownership, writing

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writing, "plan_figures", lambda table: [])
        patch.setattr(writing, "page_text", lambda *_: ownership.MARKS["report.html"])
        yield
