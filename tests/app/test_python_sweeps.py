import ast
import itertools
import linecache
import logging
import os
import signal
import subprocess
import sys
from pathlib import Path

import pandas
import pytest
import torch
from torch import nn

import fl_experiments as fl
from fl_experiments.app.run.changes import changed_given
from fl_experiments.app.run.given import model_hashes
from fl_experiments.app.terminal import Stop
from fl_experiments.engines import packing
from tests.helpers import EXACT, ROOT, metrics_of, result_of

SMALL = (*EXACT.split(), "engine=stacked", "partition.clients=4", "clients_per_round=2")
X = torch.randn(80, 4, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] > 0).long()
CELL_NUMBERS = itertools.count()
CELL = """
import torch
from torch import nn
SCALE = 2.0
def squash(x):
    return torch.tanh(x)
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.drop, self.last = nn.Linear(4, 5), nn.Dropout(0.0), nn.Linear(5, 2)
        self.names = {"a", "b", "c"}
        self.register_buffer("shift", torch.zeros(5), persistent=False)
    def forward(self, x):
        if x.dim() in {1, 2}:
            x = self.first(x) + self.shift
        return self.last(self.drop(squash(x))) * SCALE + 0.5
torch.manual_seed(0)
model = Net()
model.last.register_forward_hook(lambda layer, inputs, output: output - 1)
"""


def from_cell(text=CELL):
    """The model of a text that Python keeps no source of."""
    names = {"__name__": "notebook"}
    exec(text, names)
    return names["model"]


def from_notebook(text=CELL, shown=None):
    """As IPython does, run each statement by itself and keep the text, or else `shown`, in linecache."""
    name = f"<cell {next(CELL_NUMBERS)}>"
    names = {"__name__": "notebook"}
    linecache.cache[name] = (0, None, (shown or text).splitlines(keepends=True), name)
    for statement in ast.parse(text).body:
        exec(compile(ast.Module([statement], []), name, "exec"), names)
    return names["model"]


def changes(before, after):
    return [each.kind for each in changed_given({"given": before}, after)]


def net(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2))


def sweep(*overrides, **more):
    arguments = {"model": net(), "data": fl.from_tensors(X, Y), "folder": "s", "quiet": True} | more
    return fl.sweep(*SMALL, "rounds=3", *overrides, **arguments)


def run(*overrides, **more):
    arguments = {"model": net(), "data": fl.from_tensors(X, Y), "folder": "r", "quiet": True} | more
    return fl.run(*SMALL, "rounds=3", *overrides, **arguments)


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_jobs_with_a_given_model_merge_and_equal_single_runs(monkeypatch, capsys):
    sizes = []
    serve = packing._serve
    monkeypatch.setattr(packing, "_serve", lambda engine, each: sizes.append(len(each)) or serve(engine, each))
    study = sweep("optimizer.lr=0.01,0.3", "seed=0,1")
    assert max(sizes) == 4 and capsys.readouterr().out == ""
    assert study.table["test_mean"].tolist() == pytest.approx(pandas.read_csv("s/table.csv")["test_mean"].tolist())
    for lr, seed, loss in study.runs[["optimizer.lr", "seed", "test/loss"]].itertuples(index=False):
        assert run(f"optimizer.lr={lr}", f"seed={seed}", folder=None).metrics["test/loss"] == pytest.approx(loss, 1e-9)


def test_a_sweep_leaves_the_callers_process_and_model_as_they_were():
    def state():
        handlers = [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)]
        tensors = torch.get_rng_state().tolist(), [each.tolist() for each in model.parameters()]
        return torch.get_num_threads(), tensors, handlers, sys.stdout, logger.level, Path.cwd(), torch.is_grad_enabled()

    model = net()
    data = fl.from_tensors(X, Y)
    logger = logging.getLogger("fl_experiments")
    logger.setLevel(logging.NOTSET)
    before = state()
    first, second = (fl.sweep("seed=0,1", "rounds=1", "device.threads=3", model=model, data=data) for _ in range(2))
    assert state() == before and first.folder != second.folder


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("torch.tanh", "torch.relu"),
        ("SCALE = 2.0", "SCALE = 3.0"),
        ("+ 0.5", "+ 0.25"),
        ("+ 0.5", "- 0.5"),
        ("Dropout(0.0)", "Dropout(0.1)"),
        ("torch.zeros", "torch.ones"),
        ("output - 1", "output - 2"),
        ("manual_seed(0)", "manual_seed(1)"),
        ("model = Net()", "model = Net(); model.first.requires_grad_(False)"),
        ("{1, 2}", "{1, 3}"),
    ],
)
@pytest.mark.parametrize("made", [from_cell, from_notebook])
def test_any_change_of_a_notebooks_model_shows(made, old, new):
    assert changes(model_hashes(made()), model_hashes(made(CELL.replace(old, new))))


def test_equal_source_is_no_change_whatever_its_bytecode(monkeypatch):
    before = model_hashes(from_notebook())
    monkeypatch.setattr("fl_experiments.app.run.given._instructions", lambda code: ["of another Python"])
    edited = "# comment\n" + CELL.replace("    return torch", '    "Docstring."\n    return torch')
    after = model_hashes(from_notebook(edited))
    assert before["structure"] != after["structure"] and not changes(before, after)


def test_a_source_that_was_edited_after_it_ran_does_not_pass_for_the_code():
    edited = CELL.replace("+ 0.5", "- 0.5")
    stale = model_hashes(from_notebook(CELL, shown=edited))
    assert changes(stale, model_hashes(from_notebook(edited))) == ["code"]
    assert not changes(stale, model_hashes(from_notebook()))


def test_two_lambdas_on_one_line_are_told_apart():
    line = "model.pick = [lambda x: x + 1, lambda x: x - 1][{}]"
    assert changes(*(model_hashes(from_notebook(CELL + line.format(each))) for each in (0, 1))) == ["code"]


def test_the_hashes_of_an_earlier_release_are_still_compared():
    stored = {name: each for name, each in model_hashes(from_notebook()).items() if name != "source"}
    assert not changes(stored, model_hashes(from_notebook()))
    assert changes(stored, model_hashes(from_notebook(CELL.replace("+ 0.5", "- 0.5")))) == ["code"]


def test_lazy_layers_kept_hook_handles_and_cycles_are_no_change():
    def made():
        model = nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d())
        model.handle = model.register_forward_hook(print)
        model.group = {model}
        return model

    assert model_hashes(made()) == model_hashes(made())


def test_comments_layout_and_a_new_process_are_no_change():
    edited = "\n\n" + CELL.replace("        if x", '        """Docstring."""\n        # comment\n        if x')
    assert model_hashes(from_cell()) == model_hashes(from_cell(edited).eval())
    script = f"{CELL}\nfrom fl_experiments.app.run.given import model_hashes\nprint(model_hashes(model)['structure'])"
    environment = os.environ | {"PYTHONHASHSEED": "7", "PYTHONPATH": str(ROOT)}
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=environment).stdout
    assert printed.strip() == model_hashes(from_cell())["structure"]


@pytest.mark.parametrize(("call", "folder", "grid"), [(sweep, "s", ["seed=0,1"]), (run, "r", [])])
def test_a_cell_runs_again_but_nothing_else_passes_for_it(call, folder, grid):
    call(*grid)
    stored = files(folder)
    relu = net()
    relu[1] = nn.ReLU()
    fresh = net(1)
    refused = [
        ({"model": relu}, "structure or code of the given model"),
        ({"data": fl.from_tensors(X + (torch.arange(80) == 41)[:, None], Y)}, "content of the data"),
        ({"data": fl.from_tensors(X, Y, mirror=True)}, "content of the data"),
        ({"model": fresh}, r"initial weights.*manual_seed.*load_weights.*another folder"),
    ]
    if call is run:  # in a sweep, that is a further job
        refused.insert(0, ({"model": None}, "another config"))
    for changed, message in refused:
        with pytest.raises(fl.InputError, match=message) as refusal:
            call(*grid, **changed)
    assert files(folder) == stored
    fl.load_weights(fresh, str(refusal.value).split("load_weights(model, '")[1].split("'")[0])
    seen = []
    call(*grid, model=fresh, callbacks=[seen.append])
    assert not seen
    call(*grid, "rounds=4", callbacks=[seen.append])
    assert {each.number for each in seen} == {4}


def test_jobs_outside_the_grid_are_checked_against_the_given_parts_too():
    sweep("seed=0,1")
    for changed in ({"model": net(1)}, {"data": fl.from_tensors(-X, Y)}):
        with pytest.raises(fl.InputError, match="has changed"):
            sweep("seed=2,3", **changed)


def test_a_repeated_run_gives_the_stored_one_and_writes_nothing():
    first = run()
    stored = files("r")
    again = run()
    assert again.metrics == first.metrics and files("r") == stored
    torch.testing.assert_close(again.model.state_dict(), first.model.state_dict(), rtol=0, atol=0)


def test_a_resumed_run_takes_any_weights_but_no_other_code():
    data = fl.from_tensors(X, Y)
    trained = run("params.freeze=[first.*]", "engine=auto", model=from_cell())
    assert fl.run("resume=r", "rounds=4", model=trained.model, data=data, quiet=True).result["rounds"] == 4
    with pytest.raises(fl.InputError, match="code of the given model"):
        fl.run("resume=r", "rounds=5", model=from_cell(CELL.replace("tanh", "relu")), data=data)


def test_a_stopped_run_equals_a_shorter_one_and_resumes_to_the_whole():
    stopped = run("rounds=6", "eval.every=4", callbacks=[lambda round: round.number == 3])
    assert (stopped.status, stopped.result["stopped"]) == ("finished", "The callback <lambda> returned True.")
    assert metrics_of(stopped.folder) == metrics_of(run("eval.every=4", folder="short").folder)
    assert stopped.result["best"]["round"] == 3 and run("rounds=6", "eval.every=4").result["rounds"] == 3
    resumed = fl.run("resume=r", model=net(), data=fl.from_tensors(X, Y), quiet=True)
    assert "stopped" not in resumed.result
    assert metrics_of(resumed.folder)[3:] == metrics_of(run("rounds=6", "eval.every=4", folder="whole").folder)[3:]


def test_only_true_or_text_stops_a_run_and_callbacks_get_copies():
    harmless = [lambda round: 17, lambda round: [1], lambda round: round.metrics.clear(), lambda round: ""]
    ended = run(callbacks=[*harmless, lambda round: torch.tensor(round.number) == 2])
    assert ended.result["rounds"] == 2 and "val/loss" in ended.metrics


def test_each_job_has_its_own_rounds_and_a_stopped_one_stays_stopped():
    seen = {}

    def watch(round):
        seen.setdefault(round.folder, []).append(round.metrics["val/loss"])
        return "Seed 1 is enough." if round.settings["seed"] == 1 else None

    study = sweep("seed=0,1", callbacks=[watch])
    assert seen == {job: [each["val/loss"] for each in metrics_of(job)] for job in map(Path, study.runs["folder"])}
    assert study.runs["stopped"].fillna("").tolist() == ["", "Seed 1 is enough."]
    assert "callback stopped 1 of the 2" in Path("s/table.md").read_text()
    assert sweep("seed=0,1").runs["rounds_done"].tolist() == [3, 1]
    assert sweep("seed=0,1", "rounds=4").runs[["rounds", "rounds_done"]].values.tolist() == [[4, 4], [4, 1]]


def test_an_error_in_a_callback_names_its_line_and_fails_that_job_only(capsys):
    def fragile(round):
        return 1 / round.settings["seed"]

    study = sweep("seed=0,1", callbacks=[fragile])
    place = f"{__file__}, line {fragile.__code__.co_firstlineno + 1}"
    assert study.runs["status"].tolist() == ["failed", "finished"] and place in study.runs["error"][0]
    assert "The callback fragile failed after round 1: ZeroDivisionError" in capsys.readouterr().out
    assert sweep("seed=0,1").runs["status"].tolist() == ["finished"] * 2
    with pytest.raises(KeyError, match="nothing"):
        sweep("seed=0,1", folder="all", callbacks=[eval("lambda round: round.metrics['nothing']")])
    assert "<string>, line 1" in result_of(Path("all/seed-0"))["error"]


@pytest.mark.parametrize("at_once", [False, True])
def test_after_ctrl_c_the_same_process_continues_the_sweep(at_once, monkeypatch):
    def interrupt(round):
        if round.number == 2 and round.settings["seed"] == 1 and at_once:  # as a second Ctrl-C in a merged computation
            patch.setattr(packing, "_serve", lambda *_: signal.default_int_handler(signal.SIGINT, None))
        elif round.number == 2 and round.settings["seed"] == 1:
            signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        sweep("seed=0,1", "rounds=5", callbacks=[interrupt])
    assert fl.load_results("s")["status"].tolist() == ["interrupted"] * 2
    losses = [sweep("seed=0,1", "rounds=5", folder=folder).runs["test/loss"].tolist() for folder in ("s", "whole")]
    assert losses[0] == pytest.approx(losses[1], 1e-9)


@pytest.mark.parametrize(
    ("overrides", "arguments", "message"),
    [
        (["-m"], {}, "no flags"),
        (["model=mlp,linear"], {}, "model= is given"),
        (["resume=r"], {}, "same folder="),
        (["hydra.sweep.dir=other"], {}, "folder= is given"),
        (["hydra/launcher=basic"], {}, "do not reach"),
        (["tracker=none,mlflow"], {}, "cannot be swept"),
        (["report.rows=[algo]"], {}, "not swept"),
        (["algo=fedavg,fedprox", "report.baseline=scaffold"], {}, "No row"),
        ([], {"callbacks": print}, "list of functions"),
        ([], {"callbacks": [lambda number, metrics: None]}, "one argument"),
    ],
)
def test_what_a_sweep_cannot_do_is_refused_before_it_starts(overrides, arguments, message):
    with pytest.raises(fl.InputError, match=message):
        sweep("seed=0,1", *overrides, **arguments)
    assert not Path("s").exists()


def test_a_skipped_sweep_takes_new_report_keys_and_a_single_run_refuses_them():
    sweep("algo=fedavg,scaffold")
    table = sweep("algo=fedavg,scaffold", "report.baseline=scaffold").table
    for each in (table, pandas.read_csv("s/table.csv")):
        assert each["diff_mean"].notna().tolist() == [True, False]
    with pytest.raises(fl.InputError, match=r"report\.rows has no effect"):
        run("report.rows=[algo]")


def test_a_quiet_sweep_still_says_that_a_method_never_acted(capsys):
    fl.sweep("algo=fedavg,fedlabels", "rounds=1", quiet=True)
    assert "In 1 of the 2 jobs, FedLabels was inactive" in capsys.readouterr().out


def test_ctrl_c_survives_a_closed_pipe():
    stop = Stop()
    kept = os.dup(2)
    reader, writer = os.pipe()
    os.close(reader)
    os.dup2(writer, 2)
    try:
        stop._receive(signal.SIGINT, None)
    finally:
        os.dup2(kept, 2)
        os.close(kept)
        os.close(writer)
    assert stop()
