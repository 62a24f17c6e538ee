import doctest
import importlib
import inspect
import re
import shlex
import sys
import types
from pathlib import Path

import pandas as pd
import pytest

from fl_experiments import load_model, load_results
from fl_experiments.app.config.composer import Composer, parse
from fl_experiments.app.planning import plan_run
from fl_experiments.app.run.build import PythonParts, build
from fl_experiments.app.sweep.grid import sweep_jobs
from fl_experiments.core.nested import leaves
from tests import api_reference, config_reference
from tests.examples import PAGES, ROOT, blocks, commands, prose, write_files
from tests.helpers import COMPOSER, assert_same_model, job, trained


def test_the_config_reference_is_current_and_has_every_key():
    text = config_reference.PAGE.read_text()
    assert text == config_reference.page(), "Run: python tests/config_reference.py"
    for key, _ in leaves(job("").config):
        assert (
            f"`{key}`" in text or key.endswith("_target_") or key.startswith(("replay.optimizer", "server_optimizer"))
        )


PUBLIC = {name: each for objects in api_reference.public_objects().values() for name, each in objects.items()}


def test_the_reference_is_current_and_explains_every_public_name():
    text = api_reference.PAGE.read_text()
    assert text == api_reference.page(), "Run: python tests/api_reference.py"
    assert "UNDOCUMENTED" not in text
    for name, each in PUBLIC.items():
        assert not each.__doc__.startswith(f"{name}("), name  # what a dataclass has in place of a docstring
        for argument in inspect.signature(each).parameters if inspect.isfunction(each) else ():
            assert f"{argument}:" in each.__doc__, (name, argument)


@pytest.mark.parametrize("name", [name for name, each in PUBLIC.items() if ">>>" in each.__doc__])
def test_a_docstrings_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "notebook", notebook := types.ModuleType("notebook"))
    example = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, {}, name, None, None)
    example.globs = vars(notebook)
    assert not doctest.DocTestRunner().run(example, clear_globs=False).failed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, section in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", prose(page)):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if section:
            headings = re.findall(r"^#+ (.*)", prose(linked), re.MULTILINE)
            assert section in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], section


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if commands(page) and page.name not in ("extending.md", "tutorial.md")],
    ids=lambda page: page.name,
)
def test_commands_pass_the_configs_checks(page):
    for line in commands(page):
        _, _, module, *words = shlex.split(line, comments=True)
        if module == "fl_experiments" and not any(
            word.startswith(("--", "resume=", "hydra/sweeper")) for word in words
        ):
            overrides = [word.replace("=each", "=[a],[b]") for word in words if word != "-m"]  # `each` reads the data
            overrides += ["data.holdout_clients=[a]"] * ("experiment=leave_one_domain_out" in words)
            assert sweep_jobs(COMPOSER, parse(overrides, sweeping=True)), line


def test_the_python_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in blocks(ROOT / "docs/python.md", "python"):
        exec(block, names)
    assert len(load_results("outputs")) >= 3 and names["result"].metrics["test/accuracy"] > 0.8


def test_the_examples_of_ones_own_parts_run(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    write_files(page := ROOT / "docs/extending.md", tmp_path)
    for number, line in enumerate(commands(page)):
        assert cli(shlex.split(line)[3:], f"rounds=3 hydra.run.dir=run{number}")[0] == 0, line
    assert cli(f"--config-dir mine resume=run{number} rounds=4")[0] == 0
    sys.path.remove(str(tmp_path / "mine"))
    assert type(load_model(f"run{number}", config_dir="mine")).__name__ == "Gated"
    assert "stacked" in Path(f"run{number}/run.log").read_text()

    assert not [log for log in Path().glob("run*/run.log") if "one client at a time" in log.read_text()]

    # The page says that a client's first visit is FedProx's, and that later ones differ.
    planned = plan_run(Composer("mine"), parse(["algo=anchored", "device.dtype=float64"]))
    own = build(planned.job.config, PythonParts())[0].trainer
    own.advance(1)
    assert_same_model(own, trained("algo=fedprox algo.mu=0.1", 1))
    assert own.advance(2)["train/drift"] != trained("algo=fedprox algo.mu=0.1", 2).history[1]["train/drift"]


def test_the_tutorial_ends_in_a_table_with_the_readers_own_method(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    write_files(page := ROOT / "docs/tutorial.md", tmp_path)
    for line in commands(page):
        _, _, module, *words = shlex.split(line, comments=True)
        program = importlib.import_module("fl_experiments.app.cli" if module == "fl_experiments" else module)
        assert cli(words, main=program.main)[0] == 0, line
    table = pd.read_csv("outputs/study/table.csv")
    assert table["algo"].tolist() == ["fedavg"] * 2 + ["restricted"] * 2 and table["test_mean"].between(0.7, 1).all()
    assert "general step" in next(Path("outputs/study").glob("algo-restricted*/run.log")).read_text()


def test_the_architecture_names_the_files_that_a_round_enters():
    made = trained("engine=loop device=cpu", 1)
    entered = set()
    sys.setprofile(lambda frame, event, _: event == "call" and entered.add(Path(frame.f_code.co_filename)))
    try:
        made.advance(2)
    finally:
        sys.setprofile(None)
    package = ROOT / "fl_experiments"
    section = (ROOT / "docs/architecture.md").read_text().split("## One round")[1].split("\n## ")[0]
    named = set(re.findall(r"`(\w+/[\w/]+\.py)`", section)) - {"rounds/run_loop.py"}
    assert named == {path.relative_to(package).as_posix() for path in entered if path.is_relative_to(package)}
