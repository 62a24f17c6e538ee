"""Rows at the server: a share of the training rows, or a file of their own."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from fl_experiments import InputError, load_results, load_table
from fl_experiments.algorithms import FedAvg, Traits
from fl_experiments.app.run.build_data import build_federation, forget_data
from fl_experiments.data.federation import Role
from tests.helpers import clients_of, job, result_of, trainer

TABLE = "data=table data.path=a.csv data.label=y model=linear rounds=1"
OWN = f"{TABLE} data.server_path=own.csv"
NO_HELD = "data.val_fraction=0 data.test_fraction=0"
CONF = "--config-dir conf"


@dataclass(frozen=True, kw_only=True)
class Guided(FedAvg):
    """Adds the server's own update to the clients' mean. With a share of 0, it does not say that it needs rows."""

    share: float

    @property
    def traits(self):
        return Traits(server_fraction=self.share)

    def run_round(self, server):
        replies = server.exchange(server.select(), self.train)
        own = server.state.weights - server.as_client.fit(server.state.weights).weights[0]
        server.record_metric("train/server_rows", len(server.as_client.federation.train.rows))
        return server.step(replies.means["update"] + own)


def rows_of(count, seed, shift=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(shift, size=(count, 4)).round(6), columns=[*"abcd"])
    return frame.assign(y=["ill", "well"] * (count // 2))


@pytest.fixture(autouse=True)
def files(cli):
    rows_of(200, 0).to_csv("a.csv", index=False)
    rows_of(30, 1, shift=5).to_csv("own.csv", index=False)
    Path("conf/algo").mkdir(parents=True)
    for name, share in (("guided", 0.1), ("greedy", 0.2), ("modest", 0.001), ("silent", 0.0)):
        Path(f"conf/algo/{name}.yaml").write_text(f"_target_: {__name__}.Guided\nshare: {share}\n")


def split(overrides, share=None, data=None):
    forget_data()
    config = job(overrides).config
    algo = {} if share is None else {"algo": {"_target_": f"{__name__}.Guided", "share": share}}
    return build_federation(config | algo, torch.device("cpu"), data)


def at_server(federation):
    return np.flatnonzero(federation.role == Role.SERVER).tolist()


def inputs(federation, rows):
    return federation.rows.take(np.array(rows))["x"]


def test_a_default_a_stated_share_and_replay_give_up_the_same_rows():
    default = split(TABLE, share=0.1)
    assert len(at_server(default)) == 16  # a tenth of the 160 that do not test
    for keys in ("data.server_fraction=0.1", "replay.fraction=0.1", "replay.fraction=0.1 data.server_fraction=0.1"):
        assert split(f"{TABLE} {keys}").fingerprint == split(f"{TABLE} {keys}", 0.3).fingerprint == default.fingerprint
    assert not at_server(split(TABLE)) and not at_server(split(f"{TABLE} data.server_fraction=0", 0.1))


@pytest.mark.parametrize(("rows", "share", "count"), [(20_000, 0.001, 20), (200, 0.05, 10), (12, 0.25, 3)])
def test_a_default_share_is_raised_on_small_data(rows, share, count):
    federation = split(NO_HELD, 0.001, clients_of([rows]))
    assert federation.server_fraction == share and len(at_server(federation)) == count


def test_a_default_share_counts_groups():
    rows_of(200, 0).assign(patient=np.arange(200) // 4).to_csv("a.csv", index=False)
    assert len(at_server(split(f"{TABLE} {NO_HELD} data.group=patient", 0.001))) == 10 * 4


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (f"{TABLE} data.server_fraction=1e-9", "gives the server no row"),
        (f"{TABLE} data.server_fraction=0.1 replay.fraction=0.2", "make them equal"),
        (f"{TABLE} algo=guided data.server_fraction=0", "needs rows at the server"),
        (f"{OWN} data.server_fraction=0.1", "Remove one"),
        (f"{OWN} replay.fraction=0.1", "Remove replay.fraction or data.server_path"),
        (f"{TABLE} data.server_path=a.csv", "set data.server_fraction in its place"),
        (f"{TABLE} data.server_path=none.csv", "data.server_path: none.csv does not exist"),
        ("data.server_path=own.csv", "belongs to data=arrays"),
    ],
)
def test_refusals(cli, keys, message):
    code, _, error = cli(CONF, keys)
    assert code == 2 and message in error


def test_own_rows_are_encoded_by_the_training_rows_and_change_none_of_them():
    train = pd.DataFrame({"a": [1, 3] * 4, "kind": [*"ppqq"] * 2, "site": [*"AAAABBBB"], "y": [*"uv"] * 4})
    train.to_csv("a.csv", index=False)
    Path("own.csv").write_text("y,kind,a,site\nv,q,102,A\nu,new,2,b\n")
    keys = f"{NO_HELD} data.client=site shift=noise"
    with_own = split(f"{OWN} {keys}", 0.1)
    without = split(f"{TABLE} {keys}")
    assert at_server(with_own) == [8, 9] and with_own.client.tolist() == [0] * 4 + [1] * 4 + [-1] * 2
    assert inputs(with_own, [8, 9]).tolist() == [[100, 0, 1], [0, 0, 0]]  # the mean is 2, and the deviation 1
    assert with_own.classes[8:].tolist() == [1, 0]
    assert with_own.spec == without.spec and inputs(with_own, range(8)).equal(inputs(without, range(8)))


def write_arrays(name, count, seed):
    np.savez(name, x=np.random.default_rng(seed).normal(size=(count, 3, 4)), y=np.arange(count) % 2)


def write_users(name, count, seed):
    x = np.random.default_rng(seed).normal(size=(2, count // 2, 3)).tolist()
    users = {user: {"x": own, "y": [n % 2 for n in range(len(own))]} for user, own in zip("AB", x, strict=True)}
    Path(name).write_text(json.dumps({"users": [*users], "user_data": users}))


def write_images(name, count, seed):
    rng = np.random.default_rng(seed)
    for number in range(count):
        folder = Path(name, "uv"[number % 2])
        folder.mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(0, 256, (6, 6, 3) if seed else (4, 4), np.uint8)  # the server's are larger, and in colour
        Image.fromarray(pixels).save(folder / f"{number}.png")


def write_lines(name, count, seed):
    letters = np.random.default_rng(seed).choice([*"abcdefg", *"xyz" * seed], (count, 30))
    Path(name).write_text("\n".join(map("".join, letters)))


def write_steps(name, count, seed):
    rows_of(2 * count, seed).assign(trial=np.arange(2 * count) // 2).to_csv(name, index=False)


def write_marked(name, count, seed):
    rows_of(count, seed).assign(split=(["test"] * 2 + ["train"] * 8) * (count // 10)).to_csv(name, index=False)


def write_sparse(name, count, seed):
    values = np.random.default_rng(seed).normal(size=count)
    Path(name).write_text("".join(f"{n % 2} 1:{v} {2 + seed}:{v * v}\n" for n, v in enumerate(values)))


@pytest.mark.parametrize(
    ("keys", "suffix", "write"),
    [
        ("data=arrays", ".npz", write_arrays),
        ("data=sequences", ".npz", write_arrays),
        ("data=leaf", ".json", write_users),
        ("data=images", "", write_images),
        ("data=text", ".txt", write_lines),
        ("data=sequences data.sequence=trial data.label=y", ".csv", write_steps),
        ("data=table data.label=y", ".csv", write_marked),
        ("data=table", ".svm", write_sparse),
    ],
)
def test_each_source_takes_own_rows_and_keeps_its_split(keys, suffix, write):
    write(f"main{suffix}", 60, 0)
    write(f"extra{suffix}", 10, 1)
    without = split(f"{keys} data.path=main{suffix}")
    with_own = split(f"{keys} data.path=main{suffix} data.server_path=extra{suffix}")
    assert at_server(with_own) == [*range(60, 70)] and (with_own.client[60:] == -1).all()
    assert (with_own.role[:60] == without.role).all() and (with_own.client[:60] == without.client).all()
    assert with_own.spec == without.spec and inputs(with_own, range(60)).equal(inputs(without, range(60)))
    assert with_own.content != without.content and len(inputs(with_own, range(60, 70))) == 10


def test_copies_and_groups_of_drawn_rows_are_kept_from_the_server():
    train = rows_of(200, 0).assign(patient=np.arange(200) // 2)
    train.to_csv("a.csv", index=False)
    copies = train[:40].assign(patient=1000 + np.arange(40))
    visits = rows_of(40, 1).assign(patient=train["patient"][40:80].to_numpy())
    pd.concat([copies, visits]).to_csv("own.csv", index=False)
    without = split(f"{TABLE} data.group=patient")
    with_own = split(f"{OWN} data.group=patient")
    is_held = np.isin(without.role[:80], (Role.VAL, Role.TEST))
    assert is_held[:40].any() and is_held[40:].any() and (with_own.role[:200] == without.role).all()
    assert (with_own.role[200:] == np.where(is_held, Role.UNUSED, Role.SERVER)).all()


def test_copies_of_a_given_test_set_are_refused():
    rows_of(30, 1, shift=5)[:10].to_csv("scored.csv", index=False)
    with pytest.raises(InputError, match="10 of the 10 test rows are copies"):
        split(f"{OWN} data.test_path=scored.csv")
    assert len(at_server(split(f"{OWN} data.test_path=scored.csv data.allow_repeats=true"))) == 30


def test_the_split_round_trips_and_a_changed_file_is_noticed(cli):
    pd.concat([rows_of(30, 1), rows_of(200, 0)[:20]]).to_csv("own.csv", index=False)
    assert cli(CONF, OWN, "algo=guided hydra.run.dir=one")[0] == 0
    assert split(f"{OWN} partition=file partition.path=one seed=3").fingerprint == result_of(Path("one"))["fingerprint"]
    Path("own.csv").rename("moved.csv")
    assert cli(CONF, "resume=one rounds=2 data.server_path=moved.csv trust=[tests]")[0] == 0
    rows_of(50, 2).to_csv("moved.csv", index=False)
    code, _, error = cli(CONF, "resume=one rounds=3 trust=[tests]")
    assert code == 2 and "moved.csv has changed" in error


def test_a_split_without_own_rows_serves_unless_it_gives_the_server_others(cli):
    assert cli(TABLE, "hydra.run.dir=plain")[0] == 0
    assert cli(TABLE, "data.server_fraction=0.1 hydra.run.dir=shared")[0] == 0
    assert at_server(split(f"{OWN} partition=file partition.path=plain")) == [*range(200, 230)]
    with pytest.raises(InputError, match="gives training rows to the server"):
        split(f"{OWN} partition=file partition.path=shared")


@pytest.mark.parametrize("algo", ["fedavg", "guided"])
def test_init_from_knows_the_rows_that_its_server_saw(cli, algo):
    rows_of(30, 2).to_csv("fresh.csv", index=False)
    assert cli(CONF, OWN, f"algo={algo} data.val_fraction=0 hydra.run.dir=one")[0] == 0
    code, _, error = cli(TABLE, "data.val_fraction=0 init_from=one data.test_path=own.csv")
    assert code == 2 and "have trained init_from" in error
    assert cli(TABLE, "data.val_fraction=0 init_from=one data.test_path=fresh.csv")[0] == 0


@pytest.mark.parametrize("form", ["example", "central", "local"])
def test_privacy_allows_only_the_servers_own_rows(cli, form):
    private = f"privacy={form} data.fit_path=own.csv"
    for algo in ("guided", "silent data.server_fraction=0.1"):
        code, _, error = cli(CONF, TABLE, private, f"algo={algo}")
        assert code == 2 and "public rows from data.server_path" in error
    assert cli(TABLE, private, "data.server_fraction=0.1")[0] == 0
    assert cli(CONF, OWN, private, "algo=guided hydra.run.dir=own")[0] == 0
    assert result_of(Path("own"))["metrics"]["train/server_rows"] == 30


@pytest.mark.parametrize(
    ("keys", "share"),
    [
        ("algo=fedavg,centralized,guided,greedy", 0.2),
        ("algo=fedavg,modest", 0.063),  # 10 of 160 rows
        ("algo=fedavg,guided replay.fraction=0,0.15", 0.15),
    ],
)
def test_all_jobs_of_a_sweep_give_up_the_same_rows(cli, keys, share):
    assert cli(CONF, "-m", TABLE, keys, "hydra.sweep.dir=s")[0] == 0
    runs = load_results("s")
    assert set(runs["data.server_fraction"]) == {share}
    assert len({result_of(Path(folder))["fingerprint"] for folder in runs["folder"]}) == 1
    assert load_table("s")["diff_mean"].notna().any()


def test_jobs_that_join_a_sweep_later(cli):
    cli(CONF, "-m", TABLE, "algo=fedavg hydra.sweep.dir=old")
    _, output, _ = cli(CONF, "-m", TABLE, "algo=guided hydra.sweep.dir=old")
    assert "are not compared" in output and load_table("old")["diff_mean"].isna().all()
    for algo in ("guided", "fedavg", "greedy"):
        cli(CONF, "-m", TABLE, f"algo={algo} hydra.sweep.dir=new")
    assert load_results("new")["data.server_fraction"].tolist() == [0.1] * 3


@pytest.mark.parametrize(
    ("baseline", "other", "is_compared"),
    [
        ("data.server_fraction=0.1", "algo=guided", True),
        ("data.server_path=own.csv", "algo=guided data.server_path=own.csv", True),
        ("", "algo=fedprox replay.fraction=0.1", True),
        ("", "algo=guided", False),
        ("", "algo=guided replay.fraction=0.1", False),
        ("replay.fraction=0.2", "algo=guided", False),
        ("data.server_path=other.csv", "algo=guided data.server_path=own.csv", False),
    ],
)
def test_only_runs_with_equal_rows_at_the_server_are_compared(cli, baseline, other, is_compared):
    rows_of(30, 2).to_csv("other.csv", index=False)
    assert cli(CONF, TABLE, baseline, "hydra.run.dir=runs/a")[0] == 0
    assert cli(CONF, TABLE, other, "hydra.run.dir=runs/b")[0] == 0
    assert load_table("runs", columns=[])["diff_mean"].notna().any() == is_compared


@pytest.mark.parametrize("levels", [2, 5, 10, 20])
def test_rows_that_coincide_by_chance_neither_move_the_split_nor_are_refused(levels):
    rng = np.random.default_rng(0)
    for name, count in (("a.csv", 400), ("own.csv", 2000)):
        frame = pd.DataFrame(rng.integers(levels, size=(count, 4)), columns=[*"abcd"])
        frame.assign(y=rng.integers(2, size=count)).to_csv(name, index=False)
    with_own = split(OWN)
    assert (with_own.role[:400] == split(TABLE).role).all() and len(at_server(with_own)) > 1990


@pytest.mark.parametrize("config", ["algo=fltrust", "replay.fraction=0.3"])
def test_the_server_has_no_rows_of_a_client_that_is_held_out(config):
    federation = trainer(f"{config} data.holdout_clients=['01']", data=clients_of([60, 60, 60])).setup.federation
    assert (federation.role[60:120] == Role.HOLDOUT).all() and (federation.role == Role.SERVER).any()
