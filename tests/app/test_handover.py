"""A copy of a sweep's recipe makes its table again."""

import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest

from fl_experiments import load_table, report, rerun, sweep
from fl_experiments.app.config.composer import Composer, parse
from fl_experiments.app.planning import plan_sweep
from fl_experiments.app.run.build import PythonParts
from fl_experiments.app.sweep.handover import write_recipe
from fl_experiments.records.recipe import Recipe
from fl_experiments.records.report import writing
from fl_experiments.records.report.page import page_text
from tests.helpers import ALL_TRAIN, COMPOSER, EXACT, ROOT, clients_of, forked

FILES = {
    "mine/algo/gentle.yaml": "# name: Gentle\ndefaults: [careful]\nshare: 0.5\n",
    "mine/algo/careful.yaml": "_target_: handed_over.gentle.Gentle\n",
    "mine/algo/unused.yaml": "_target_: secret.Plan\n",
    "mine/handed_over/__init__.py": "",
    "mine/handed_over/factor.py": "ONE = 1\n",
    "mine/handed_over/gentle.py": """from dataclasses import dataclass
from fl_experiments.algorithms import FedAvg
from .factor import ONE

@dataclass(frozen=True)
class Gentle(FedAvg):
    share: float = ONE

    def combine(self, server, means, participation):
        step, memory = super().combine(server, means, participation)
        return self.share * step, memory
""",
}


def test_another_person_makes_the_table_from_the_recipe_alone(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "page_text", page_text)  # this test reads the page
    for name, text in FILES.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    keys = f"--config-dir mine -m {EXACT} model=linear local.steps=2 rounds=2 seed=0,1 hydra.sweep.dir=s"
    assert cli(keys, "algo=fedavg,gentle algo.share=0.2,0.6")[0] == cli(keys, "algo=scaffold")[0] == 0
    assert cli("s --metrics accuracy,macro_f1 --baseline scaffold", main=report.main)[0] == 0
    shutil.copytree("s/recipe", tmp_path / "elsewhere/copy")
    shutil.rmtree("mine")
    for name in [name for name in sys.modules if name.startswith("handed_over")]:
        del sys.modules[name]
    with forked(rerun.main, ["copy", "--output", "again"], cwd=tmp_path / "elsewhere") as process:
        process.join()
    assert process.exitcode == 0, Path("elsewhere/output").read_text()
    pd.testing.assert_frame_equal(pd.read_csv("elsewhere/again/table.csv"), pd.read_csv("s/table.csv"))
    assert "Gentle" in Path("elsewhere/again/table.md").read_text() and not Path("s/recipe/algo/unused.yaml").exists()
    page = Path("elsewhere/again/report.html").read_text()
    assert "python -m fl_experiments.rerun recipe --output again" in page and "torch 2." in page
    assert ["algo=scaffold" in each for each in Recipe.read(Path("s/recipe")).commands] == [False, True]


NARROWED = {
    "leave_one_domain_out": " data.holdout_clients=[a],[b]",  # `each` would load the data to list them
    "attacks": " aggregator=mean,krum",
}
SHIPPED = [
    f"experiment={file.stem} seed=0{NARROWED.get(file.stem, '')}" for file in (ROOT / "conf/experiment").glob("*.yaml")
]
AWKWARD = [
    "experiment=paper_table algo=fedprox seed=3 tuning=halving report.names={fedprox:Ours}",
    "experiment=centralized,full_server seed=0",
    "data=digits,synthetic optimizer@replay.optimizer=adam replay.fraction=0.1 optimizer.lr=${server_optimizer.lr}",
    r"data=table data.label='a,\${b}' data.label_map={x:1} server_optimizer=sgd,fedadam server_optimizer.lr=0.5",
    "algo=fedbuff +algo@algo.client=fedprox algo.client.mu=0.1,1 params.lr_scale=[{match:a,scale:2}]",
]


@pytest.mark.parametrize("keys", sorted(SHIPPED) + AWKWARD)
def test_the_experiment_file_gives_the_same_jobs(keys, tmp_path):
    planned = plan_sweep(COMPOSER, parse(keys.split(), sweeping=True))
    write_recipe(planned, COMPOSER, PythonParts(), tmp_path, has_others=False)
    (step,) = Recipe.read(tmp_path / "recipe").steps
    again = plan_sweep(Composer(tmp_path / "recipe"), parse(step, sweeping=True))

    def settings(sweep):
        return sorted(repr(sorted(job.settings.items())) for job in sweep.jobs.values())

    assert settings(again) == settings(planned)


def test_a_command_that_covers_all_jobs_replaces_the_earlier_steps(cli):
    for seeds in ("0,1", "0,1,2"):
        cli(f"-m seed={seeds} rounds=1 hydra.sweep.dir=s")
    assert len(Recipe.read(Path("s/recipe")).steps) == len(list(Path("s/recipe/experiment").iterdir())) == 1
    assert cli("s --output again rounds=2", main=rerun.main)[0] == 0 and load_table("again")["seeds"].tolist() == [3]


def test_what_a_recipe_cannot_repeat_or_would_replace_is_refused(cli):
    sweep("seed=0,1", "rounds=1", *ALL_TRAIN.split(), data=clients_of([9, 9]), folder="given", quiet=True)
    assert "came from Python" in cli("given/recipe --output again", main=rerun.main)[2]
    Path("s/recipe").mkdir(parents=True)
    assert "may be yours" in cli("-m seed=0,1 hydra.sweep.dir=s")[2]
    assert "has no recipe.json" in cli("s/recipe --output again", main=rerun.main)[2]
