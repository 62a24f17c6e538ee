import re
import shlex
import sys
from pathlib import Path

import pytest

from fl_experiments import load_model, load_results
from fl_experiments.app.config.composer import Composer, parse
from fl_experiments.app.config.job import leaves
from fl_experiments.app.planning import plan_run
from fl_experiments.app.run.build import PythonParts, build
from fl_experiments.app.sweep.grid import sweep_jobs
from tests import config_reference
from tests.examples import PAGES, ROOT, blocks, commands, write_files
from tests.helpers import COMPOSER, assert_same_model, job, trained


def test_the_config_reference_is_current_and_has_every_key():
    text = config_reference.PAGE.read_text()
    assert text == config_reference.page(), "Run: python tests/config_reference.py"
    for key, _ in leaves(job("").config):
        assert (
            f"`{key}`" in text or key.endswith("_target_") or key.startswith(("replay.optimizer", "server_optimizer"))
        )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target


@pytest.mark.parametrize(
    "page", [page for page in PAGES if commands(page) and page.name != "extending.md"], ids=lambda page: page.name
)
def test_commands_pass_the_configs_checks(page):
    for line in commands(page):
        _, _, module, *words = shlex.split(line, comments=True)
        if module == "fl_experiments" and not any(
            word.startswith(("--", "resume=", "hydra/sweeper")) for word in words
        ):
            assert sweep_jobs(COMPOSER, parse([word for word in words if word != "-m"], sweeping=True)), line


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

    # The page says that a client's first visit is FedProx's, and that later ones differ.
    planned = plan_run(Composer("mine"), parse(["algo=anchored", "device.dtype=float64"]))
    own = build(planned.job.config, PythonParts())[0].trainer
    own.advance(1)
    assert_same_model(own, trained("algo=fedprox algo.mu=0.1", 1))
    assert own.advance(2)["train/drift"] != trained("algo=fedprox algo.mu=0.1", 2).history[1]["train/drift"]
