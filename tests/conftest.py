import gc
import logging
import os

import pytest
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


def pytest_collection_finish():
    gc.freeze()  # the libraries are imported by now, and each full collection would search them again


@pytest.fixture(autouse=True)
def default_log_level():
    """A command lowers the level for the rest of its process, which would change what a later test's caplog sees."""
    logging.getLogger("fl_experiments").setLevel(logging.NOTSET)


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Decoded images must not land in the cache of whoever runs the tests."""
    os.environ["FL_EXPERIMENTS_CACHE"] = str(tmp_path_factory.mktemp("cache"))


PROVEN = set()


@pytest.fixture(autouse=True)
def each_model_proven_once(monkeypatch):
    """Proving that a model may be stacked takes longer than most tests train, so a built-in one is proven only once."""
    from fl_experiments.engines import choice
    from fl_experiments.engines.stacked.tracing import traced
    from fl_experiments.models.state import left_unchanged
    from fl_experiments.models.structure import hooked_part

    prove = choice.proven_programs

    def proven_once(context, rows, sample, products):
        module, task = context.module, context.task
        is_torchs = all(type(layer).__module__.startswith("torch.nn.modules.") for layer in module.modules())
        if not is_torchs or hooked_part(module) or not task.is_built_in:
            return prove(context, rows, sample, products)
        tensors = [(name, each.requires_grad) for name, each in module.named_parameters()]
        kind = repr((module, tensors, type(task), task.spec, context.device, context.dtype, context.bfloat16))
        if kind in PROVEN:
            with left_unchanged(module):
                return traced(context, True), traced(context, False)
        programs = prove(context, rows, sample, products)
        if programs[0].path == "layers":
            PROVEN.add(kind)
        return programs

    monkeypatch.setattr(choice, "proven_programs", proven_once)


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
