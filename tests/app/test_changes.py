"""The user's own code and data: changes are noticed, and errors are located."""

import importlib
import sys
from pathlib import Path

import pytest

from fl_experiments import InputError, load_results, run
from fl_experiments.app.run.own_code import code_hashes, own_source
from tests.helpers import result_of

MODEL = """from torch import nn
from lab.parts import scale

class Net(nn.Linear):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)

    def forward(self, x):
        return scale(super().forward(x.flatten(1)))
"""
FILES = {
    "model/own.yaml": "_target_: own_net.Net",
    "own_net.py": MODEL,
    "lab/__init__.py": "",
    "lab/parts.py": "def scale(x):\n    from . import constants\n    return x * constants.GAIN\n",
    "lab/constants.py": "GAIN = 1\n",
    "lab/unused.py": "",
}
ROWS = "a,y\n" + "".join(f"{n}.5,{n % 2}\n" for n in range(60))
TABLE = "data=table data.label=y partition.clients=2"


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """Writes FILES into mine/. The function edits one, and forgets its import as a new process would."""
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path / "mine")])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def forget():
        own_source.cache_clear()
        for name in [name for name in sys.modules if name.partition(".")[0] in ("own_net", "lab")]:
            del sys.modules[name]

    def replace(name, old, new):
        text = (tmp_path / "mine" / name).read_text()
        assert old in text
        (tmp_path / "mine" / name).write_bytes(text.replace(old, new).encode())
        forget()

    for name, text in FILES.items():
        (tmp_path / "mine" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "mine" / name).write_text(text)
    forget()
    yield replace
    forget()


def test_the_hash_covers_own_imports_and_only_their_code(edit):
    before = code_hashes(["own_net.Net", "torch.optim.RAdam", "fl_experiments.algorithms.FedAvg"])
    assert list(before) == ["lab", "lab.constants", "lab.parts", "own_net"]
    edit("own_net.py", "(nn.Linear):", '( nn.Linear ):  # a comment\n    """A docstring."""\n')
    edit("own_net.py", "\n", "\r\n")
    edit("lab/constants.py", "1", "2")
    assert [name for name, value in code_hashes(["own_net.Net"]).items() if value != before[name]] == ["lab.constants"]


def test_resume_refuses_edited_code_unless_this_command_allows_it(cli, edit):
    assert cli("--config-dir mine model=own rounds=1 hydra.run.dir=run allow_changed=[code]")[0] == 0
    first = result_of(Path("run"))
    edit("lab/constants.py", "1", "2")
    for allowed in ("", "allow_changed=[data]"):
        code, _, error = cli(f"--config-dir mine resume=run rounds=2 {allowed}")
        assert code == 2 and "constants.py has changed" in error and "allow_changed=[code]" in error
    assert cli("--config-dir mine resume=run allow_changed=[typo]")[0] == 2 and result_of(Path("run")) == first
    assert cli("--config-dir mine resume=run allow_changed=[code]")[0] == 0
    assert result_of(Path("run"))["code"] == first["code"]  # no round ran with the new code
    assert cli("--config-dir mine resume=run rounds=2 allow_changed=[code]")[0] == 0
    assert cli("--config-dir mine resume=run rounds=3")[0] == 0


def test_a_module_that_was_edited_after_its_import_is_refused_until_it_is_reloaded(cli, edit):
    first = run("model=own", "rounds=0", config_dir="mine", quiet=True)
    Path("mine/lab/constants.py").write_text("GAIN = 2")
    with pytest.raises(InputError, match=r"importlib\.reload\(lab\.constants\)"):
        run("model=own", "rounds=0", config_dir="mine", quiet=True)
    importlib.reload(sys.modules["lab.constants"])
    assert run("model=own", "rounds=0", config_dir="mine", quiet=True).result["code"] != first.result["code"]


@pytest.mark.parametrize("grid", ["model=own,linear", "model=own,linear,mlp", "model=linear,mlp"])
def test_a_sweep_refuses_edited_code_also_of_jobs_outside_its_grid(cli, edit, grid):
    sweep = "--config-dir mine -m rounds=1 local.steps=1 hydra.sweep.dir=s"
    assert cli(sweep, "model=own,linear")[0] == 0
    edit("own_net.py", "scale(super", "2 * scale(super")
    code, _, error = cli(sweep, grid)
    assert code == 2 and "own_net.py has changed" in error and len(load_results("s")) == 2
    code, output, _ = cli(sweep, grid, "allow_changed=[code]")
    assert code == 0 and "own_net.py has changed" in output


@pytest.mark.parametrize("seeds", ["0,1", "0,1,2", "2,3"])
def test_a_sweeps_data_may_move_but_not_change(cli, seeds):
    sweep = f"-m {TABLE} rounds=1 hydra.sweep.dir=s"
    Path("t.csv").write_text(ROWS)
    assert cli(sweep, "data.path=t.csv seed=0,1")[0] == 0
    Path("t.csv").write_text(ROWS.replace("59.5,", "59.7,"))
    code, _, error = cli(sweep, f"data.path=t.csv seed={seeds}")
    assert code == 2 and "t.csv has changed" in error and "allow_changed=[data]" in error
    Path("moved.csv").write_text(ROWS)
    assert cli(sweep, "data.path=moved.csv seed=0,1 rounds=2")[0] == 0
    assert load_results("s")["rounds_done"].tolist() == [2, 2]
    assert cli(sweep, f"data.path=t.csv seed={seeds} rounds=2 allow_changed=[data]")[0] == 0


def test_a_killed_job_is_checked_by_its_checkpoint(cli):
    sweep = f"-m {TABLE} data.path=t.csv rounds=1 seed=0,1 hydra.sweep.dir=s"
    Path("t.csv").write_text(ROWS)
    assert cli(sweep)[0] == 0
    for result in Path("s").glob("*/result.json"):
        result.unlink()
    Path("t.csv").write_text(ROWS.replace("59.5,", "59.7,"))
    code, _, error = cli(sweep)
    assert code == 2 and "t.csv has changed" in error


def test_scores_on_the_old_data_do_not_compete_for_the_best_round(cli):
    Path("t.csv").write_text(ROWS)
    cli(f"{TABLE} data.path=t.csv rounds=2 optimizer.lr=0 hydra.run.dir=run")
    assert result_of(Path("run"))["best"]["round"] == 1
    Path("t.csv").write_text(ROWS.replace("59.5,", "59.7,"))
    assert cli("resume=run rounds=4 allow_changed=[data]")[0] == 0
    assert result_of(Path("run"))["best"]["round"] == 3


def test_a_sweep_refuses_changed_initial_weights(cli):
    run("rounds=0", folder="start", quiet=True)
    sweep = "-m init_from=start rounds=1 hydra.sweep.dir=s"
    assert cli(sweep, "seed=0,1")[0] == cli(sweep, "seed=0,1")[0] == 0
    run("resume=start", "rounds=1", quiet=True)
    code, _, error = cli(sweep, "seed=0,1,2")
    assert code == 2 and "init_from=" in error and "allow_changed=[data]" in error


def test_a_sweep_refuses_a_changed_model_folder(cli, edit):
    edit("own_net.py", "self, inputs, outputs", "self, inputs, outputs, name")
    edit("model/own.yaml", "Net", "Net\nname: base")
    Path("base").mkdir()
    Path("base/weights.bin").write_text("first")
    sweep = "--config-dir mine -m model=own rounds=1 seed=0,1 hydra.sweep.dir=s"
    assert cli(sweep)[0] == 0
    Path("base/weights.bin").write_text("second")
    assert "model.name=base has changed" in cli(sweep)[2]


@pytest.mark.parametrize(
    ("file", "old", "new", "line", "code"),
    [
        ("own_net.py", "from lab.parts", "from absent", 2, 2),
        ("own_net.py", "import scale", "import absent", 2, 2),
        ("lab/parts.py", "(x):", "(x)", 1, 2),
        ("lab/parts.py", "def scale", "assert False\ndef scale", 1, 2),
        ("own_net.py", "__init__(inputs, outputs)", "__init__(inputs, -outputs)", 6, 1),
    ],
)
def test_an_error_in_an_import_or_a_constructor_shows_its_line(cli, edit, file, old, new, line, code):
    edit(file, old, new)
    exit_code, _, error = cli("--config-dir mine model=own")
    assert exit_code == code and f"{Path(file)}, line {line})" in error and "Traceback" not in error


def test_an_error_in_training_shows_its_line_and_the_mended_sweep_goes_on(cli, edit):
    fault = "1 / (1 - self.training) * scale(super"
    edit("own_net.py", "scale(super", fault)
    code, _, error = cli("--config-dir mine model=own engine=loop hydra.run.dir=run")
    assert code == 1 and "own_net.py, line 9" in error and "own_net.py, line 9" in result_of(Path("run"))["error"]
    sweep = "--config-dir mine -m model=own,linear engine=loop rounds=1 hydra.sweep.dir=s"
    code, output, _ = cli(sweep)
    assert code == 1 and "own_net.py, line 9" in output.partition("Failed: s/model-own")[2]
    edit("own_net.py", fault, "scale(super")
    assert cli(sweep)[0] == 0


def test_a_run_that_failed_before_any_round_resumes_with_mended_code(cli, edit):
    fault = "1 / (1 - self.training) * scale(super"
    edit("own_net.py", "scale(super", fault)
    assert cli("--config-dir mine model=own engine=loop rounds=1 hydra.run.dir=run")[0] == 1
    edit("own_net.py", fault, "scale(super")
    assert cli("--config-dir mine resume=run")[0] == 0 and result_of(Path("run"))["status"] == "finished"
