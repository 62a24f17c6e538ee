"""On a user's own data, ε covers the model's files."""

import json
import stat
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

from fl_experiments import predict_file
from tests.helpers import metrics_of, result_of, trainer

TABLE = "data=table data.path=a.csv data.label=y data.client=site model=linear rounds=2"
NUMBERS = f"{TABLE} data.scale=none data.drop=[kind,note]"
SECRETS = ("Zebulon", "Quaggaville", "4111111111111111", "Okapi")


@pytest.fixture(autouse=True)
def private_file(cli):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"a": rng.normal(size=120), "b": rng.normal(size=120), "y": ["ill", "well"] * 60})
    frame["site"] = np.repeat(["Quaggaville", "Oslo", "Rome"], 40)
    frame["kind"] = ["Okapi", *rng.choice(["p", "q"], 119)]
    frame["note"] = [f"Zebulon {number} paid with 4111111111111111" for number in range(120)]
    frame.loc[3, "a"] = np.nan
    frame.to_csv("a.csv", index=False)
    Path("public.csv").write_text("a,b,kind\n-1,0,p\n1,4,q\n")
    return frame


def epsilons(folder):
    return [metrics["privacy/epsilon"] for metrics in metrics_of(Path(folder))]


def weights(folder):
    return torch.cat([each.ravel() for each in load_file(f"{folder}/model.safetensors").values()])


@pytest.mark.parametrize("form", ["example", "central", "local"])
def test_the_seed_does_not_give_the_noise_away_but_the_run_resumes_exactly(cli, form):
    keys = f"{NUMBERS} privacy={form} checkpoint.every=1 clients_per_round=2"
    for name, more in (("one", ""), ("two", ""), ("open", "data.public=true"), ("again", "data.public=true")):
        assert cli(keys, more, f"hydra.run.dir={name}")[0] == 0
    assert (weights("one") != weights("two")).all() and weights("open").equal(weights("again"))

    key = Path("one/checkpoints/secret.key")
    before = weights("one")
    assert stat.S_IMODE(key.stat().st_mode) == 0o600 and not Path("open/checkpoints/secret.key").exists()
    forms = key.read_bytes(), key.read_bytes().hex().encode()
    for file in filter(Path.is_file, Path("one").rglob("*")):
        assert file == key or not any(each in file.read_bytes() for each in forms)
    Path("one/checkpoints/latest.safetensors").unlink()
    assert cli("resume=one")[0] == 0 and weights("one").equal(before)


@pytest.mark.parametrize(
    ("keys", "fix"),
    [
        (TABLE, "data.fit_path"),
        (f"{TABLE} data.drop=kind", "data.scale=none"),
        (f"{NUMBERS} data.label=b data.drop=[y,kind,note]", "data.scale_targets=false"),
        (f"{NUMBERS} data.label=kind data.drop=[y,note] data.test_fraction=0 data.val_fraction=0", "rare ones"),
        ("data=text data.path=a.csv data.text=note data.tokenizer=words", "data.tokenizer to bytes"),
        (f"{NUMBERS} select.patience=1", "select.patience"),
        (f"{NUMBERS} scheduler=plateau", "plateau"),
        (f"{NUMBERS} replay.fraction=0.1", "replay.fraction"),
        ("data.public=false augment.subtract_mean=true", "augment.mean"),
    ],
)
def test_what_would_be_fitted_without_noise_is_refused(cli, keys, fix):
    code, output, error = cli(keys, "privacy=central")
    assert code == 2 and fix in error and "data.public=true" in error
    assert not [secret for secret in SECRETS if secret in output + error]


@pytest.mark.parametrize("keys", [NUMBERS, f"{TABLE} data.fit_path=public.csv"])
def test_the_models_description_does_not_depend_on_any_row(cli, private_file, keys):
    _, output, _ = cli(keys, "privacy=example hydra.run.dir=one")
    private_file.assign(a=private_file["a"] * 2 + 5, kind="q").to_csv("a.csv", index=False)
    assert cli(keys, "privacy=example hydra.run.dir=two")[0] == 0
    assert Path("one/config.json").read_text() == Path("two/config.json").read_text()
    stored = [file for name in ("*.log", "*.json", "*.yaml") for file in Path("one").rglob(name)]
    assert not [secret for secret in SECRETS for text in (output, *map(Path.read_text, stored)) if secret in text]
    assert len(predict_file("one", "a.csv")) == 120


def test_a_public_table_gives_the_scales_and_categories(cli):
    assert cli(TABLE, "data.fit_path=public.csv privacy=example hydra.run.dir=one")[0] == 0
    a, b, kind = json.loads(Path("one/config.json").read_text())["spec"]["encoding"]["columns"]
    assert (a["shift"], a["scale"], b["shift"], b["scale"], kind["categories"]) == ([0], [1], [2], [2], ["p", "q"])


def test_an_error_about_a_private_cell_names_only_its_place(cli, private_file):
    private_file.astype({"b": object}).assign(b=["Zebulon", *range(119)]).to_csv("a.csv", index=False)
    code, output, error = cli(NUMBERS, "privacy=example")
    assert code == 2 and "row 2" in error and "Zebulon" not in output + error
    assert "Zebulon" in cli(NUMBERS)[2]


@pytest.mark.parametrize("form", ["example", "none"])
def test_taking_a_private_runs_best_round_is_warned_of(cli, capsys, form):
    assert cli(NUMBERS, f"privacy={form} rounds=1 hydra.run.dir=run")[0] == 0
    for best in (True, False):
        predict_file("run", "a.csv", best=best)
        assert ("ε does not cover" in capsys.readouterr().err) == (best and form != "none")


@pytest.mark.parametrize("form", ["example", "central", "local"])
def test_an_account_goes_on_through_init_from(cli, form):
    keys = f"{NUMBERS} privacy={form} privacy.noise=3"
    assert cli(keys, "rounds=6 hydra.run.dir=whole")[0] == 0
    assert cli(keys, "hydra.run.dir=first")[0] == 0
    assert cli(keys, "init_from=first seed=1 rounds=1 hydra.run.dir=second")[0] == 0
    assert cli("resume=second rounds=2")[0] == 0
    assert cli(keys, "init_from=second hydra.run.dir=third")[0] == 0
    assert epsilons("first") + epsilons("second") + epsilons("third") == pytest.approx(epsilons("whole"))

    target = f"{NUMBERS} privacy={form} init_from=first privacy.epsilon="
    assert "for both runs together" in cli(f"{target}{epsilons('first')[-1] / 2}")[2]
    assert cli(f"{target}{epsilons('whole')[3]} hydra.run.dir=calibrated")[0] == 0
    assert result_of(Path("calibrated"))["noise"] == pytest.approx(3, rel=2e-3)


@pytest.mark.parametrize(
    ("source", "ours", "message"),
    [
        ("", "", "without privacy"),
        ("", "data.client=null data.drop=[kind,note,site]", "have trained init_from"),
        ("", "data.val_fraction=0 data.test_fraction=0 data.client=null data.drop=[kind,note,site]", "without privacy"),
        ("privacy=example data.public=true", "", "its seed gives away"),
        ("privacy=central", "", "another form of privacy"),
    ],
)
def test_a_source_that_no_account_covers_is_refused(cli, source, ours, message):
    assert cli(NUMBERS, source, "hydra.run.dir=first")[0] == 0
    code, _, error = cli(NUMBERS, ours, "privacy=example init_from=first")
    assert code == 2 and message in error


def test_delta_is_below_one_over_the_units(cli):
    many = "data=synthetic data.clients=100000 data.rows=2 data.features=2 data.on_demand=true privacy=central"
    assert trainer(many).setup.privacy.delta == 1e-6 and trainer("privacy=central").setup.privacy.delta == 1e-5
    assert "privacy.delta=0.01" in cli("privacy=central privacy.delta=0.05")[2]


@pytest.mark.parametrize(
    "keys",
    [
        ["tracker=mlflow", "tracker.uri='postgresql://me:hunter2@localhost/runs'"],
        ["tracker=mlflow", "tracker.uri='sqlite:///a.db?password=hunter2'", "-m", "seed=0,1"],
        ["tracker=mlflow", "tracker.uri=${oc.env:ADDRESS}"],
        ["-m", "hydra/sweeper=optuna", "seed=0,1", "hydra.sweeper.storage='mysql://me:hunter2@localhost/a'"],
    ],
)
def test_a_password_reaches_no_file(cli, monkeypatch, keys):
    monkeypatch.setenv("ADDRESS", "http://me:hunter2@localhost")
    code, output, error = cli(keys)
    assert code == 2 and "holds a password" in error and "hunter2" not in output + error
    assert not Path("outputs").exists()


def test_the_log_has_the_public_categories_and_counts_the_cells_outside_them(cli):
    assert cli(TABLE, "data.fit_path=public.csv privacy=example rounds=0 hydra.run.dir=run")[0] == 0
    log = Path("run/run.log").read_text()
    assert "Column 'kind': 2 categories" in log and "1 cells of the column 'kind' become all zeros" in log
