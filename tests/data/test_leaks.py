"""Held-out rows stay unseen. Where the labels are noise, an honest score is chance."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from sklearn.ensemble import ExtraTreesClassifier

from fl_experiments import InputError, from_tensors, run
from fl_experiments.data.federation import Role, Splitting, federate
from fl_experiments.data.partitions import Auto, Iid, Natural
from fl_experiments.data.sources.images import images
from fl_experiments.data.sources.sequences import sequences
from fl_experiments.data.sources.table import table
from fl_experiments.data.sources.text import text
from fl_experiments.data.split_files import FromFile
from tests.helpers import result_of


def split(dataset, partition=None, **keys):
    return federate(dataset, partition or Iid(clients=4), Splitting(**keys), 0)


def memorised_accuracy(federation):
    """The held-out accuracy of trees that learn their training rows by heart, and so find any leak."""
    trains = federation.role == Role.TRAIN
    train, held = (federation.rows.take(np.flatnonzero(rows)) for rows in (trains, ~trains))
    return ExtraTreesClassifier(20, random_state=0).fit(train["x"], train["y"]).score(held["x"], held["y"])


def noise(rng, subjects=400, visits=1, copies=1, by_label=False, **columns):
    """A table whose labels are noise. `columns` names a `number` for each row, and a `subject` as number or text."""
    y = rng.integers(2, size=subjects)
    y = np.sort(y) if by_label else y
    x = np.repeat(rng.normal(size=(subjects, 6)), visits, 0) + 0.05 * rng.normal(size=(subjects * visits, 6))
    frame = pd.DataFrame(x.round(3)).add_prefix("f").assign(y=np.repeat(y, visits))
    for kind, form in (("subject", "S{}".format), ("subject_number", int)):
        if kind in columns:
            frame[columns[kind]] = [form(1000 + each) for each in np.repeat(range(subjects), visits)]
    frame = frame.loc[frame.index.repeat(copies)]
    return frame.assign(**{columns["number"]: 7 + 2 * np.arange(len(frame))}) if "number" in columns else frame


@settings(max_examples=60)
@given(
    seed=st.integers(0, 1000),
    visits=st.sampled_from([1, 2, 5]),
    copies=st.sampled_from([1, 3]),
    by_label=st.booleans(),
    shuffled=st.booleans(),
    number=st.sampled_from([None, "id", "v17"]),
    kind=st.sampled_from(["subject", "subject_number"]),
    name=st.sampled_from(["patient_id", "code"]),
    role=st.sampled_from([None, "drop", "group"]),
    test_file=st.booleans(),
)
def test_noise_is_refused_or_scores_at_chance(
    tmp_path_factory, seed, visits, copies, by_label, shuffled, number, kind, name, role, test_file
):
    rng, folder = np.random.default_rng(seed), tmp_path_factory.mktemp("noise")
    frame = noise(rng, 400, visits, copies, by_label, **{kind: name}, **({"number": number} if number else {}))
    frame = frame.sample(frac=1, random_state=seed) if shuffled else frame
    is_test = rng.random(len(frame)) < 0.25 * test_file
    frame[~is_test].to_csv(folder / "a.csv", index=False)
    frame[is_test].to_csv(folder / "b.csv", index=False)
    try:
        dataset = table(
            folder / "a.csv", folder / "b.csv" if test_file else None, label="y", **({role: name} if role else {})
        )
        federation = split(dataset)
    except InputError as refusal:
        assert "data.group" in str(refusal) or "copies" in str(refusal)
        assert visits * copies > 1 and (role != "group" or test_file)
    else:
        assert memorised_accuracy(federation) < 0.66


def test_those_trees_do_find_the_leaks(tmp_path):
    rng = np.random.default_rng(0)
    for frame in (noise(rng, copies=3), noise(rng, visits=5), noise(rng, by_label=True, number="id")):
        frame.to_csv(tmp_path / "a.csv", index=False)
        dataset = table(tmp_path / "a.csv", label="y", columns=[name for name in frame if name != "y"])
        assert memorised_accuracy(split(dataset, allow_repeats=True)) > 0.9


def test_a_group_has_one_role_and_one_drawn_client():
    rng = np.random.default_rng(0)
    group = rng.integers(100, size=600)
    x = rng.normal(size=(600, 8))
    x[group == 1] = x[group == 0][0]  # copies tie two groups together
    federation = split(from_tensors(x, rng.integers(2, size=600), group=group))
    sides = pd.DataFrame(
        {"role": federation.role, "client": np.where(federation.role == Role.TEST, -1, federation.client)}
    )
    assert (sides.groupby(group.clip(1)).nunique() == 1).all(axis=None)
    assert len(np.unique(group.clip(1)[federation.role == Role.TEST])) in (19, 20)


@pytest.mark.parametrize(("columns", "levels"), [(2, 3), (4, 4), (8, 3), (16, 2), (3, 30)])
@pytest.mark.parametrize("form", ["even", "correlated", "sparse", "one-hot"])
def test_natural_coincidences_are_not_refused(columns, levels, form):
    rng = np.random.default_rng(0)
    x = rng.integers(levels, size=(2000, columns))
    if form == "correlated":
        x = np.where(rng.random(x.shape) < 0.9, x[rng.integers(8, size=2000)], x)
    x = x * (rng.random(x.shape) < 0.05) if form == "sparse" else x
    x = np.eye(levels)[x].reshape(2000, -1) if form == "one-hot" else x
    y = x[:, 0] > 0
    assert (split(from_tensors(x[500:], y[500:], test=(x[:500], y[:500]))).role == Role.TEST).sum() == 500


def test_a_coarse_table_is_split_row_by_row():
    x = np.random.default_rng(0).integers(3, size=(500, 2))
    dataset = from_tensors(x, x[:, 0])
    assert split(dataset).fingerprint == split(dataset, allow_repeats=True).fingerprint


def test_ordinary_whole_numbers_and_categories_stay_inputs(tmp_path):
    rng = np.random.default_rng(0)
    age, city = rng.integers(18, 90, 3000), rng.integers(60, size=3000)
    columns = {"age": age, "income": rng.integers(10**6, size=3000), "hour": np.arange(3000) % 24}
    columns |= {"city": [f"c{each}" for each in city], "rent": city + 9 * rng.normal(size=3000), "y": age > 50}
    pd.DataFrame(columns).to_csv(tmp_path / "a.csv", index=False)
    assert len(split(table(tmp_path / "a.csv", label="y")).spec.encoding["columns"]) == 5


@pytest.mark.parametrize("where", ["test", "val", "test_sets"])
def test_a_few_copies_anywhere_in_a_given_set_are_refused(where):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(3000, 20)), rng.integers(2, size=3000)
    x[-3:] = x[1990:1993]
    held = x[2000:], y[2000:]
    dataset = from_tensors(x[:2000], y[:2000], **{where: {"night": held} if where == "test_sets" else held})
    with pytest.raises(InputError, match=r"\d of the 1,000 .* are copies.*data\.allow_repeats=true"):
        split(dataset)
    assert split(dataset, allow_repeats=True).repeats is None


def test_a_held_out_client_must_not_share_rows_or_groups():
    rng = np.random.default_rng(0)
    x, y, client = rng.normal(size=(200, 20)), rng.integers(2, size=200), np.arange(200) // 100
    for dataset in (
        from_tensors(np.tile(x[:100], (2, 1)), y, client=client),
        from_tensors(x, y, client=client, group=np.arange(200) % 50),
    ):
        with pytest.raises(InputError, match="held-out clients' rows"):
            split(dataset, Natural(), holdout_clients=("1",))


def test_every_image_is_compared_by_its_pixels(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(150, 6, 6), dtype=np.uint8)
    for name, number in [
        *((f"train/{n % 2}/{n:03}.png", n) for n in range(140)),
        ("test/0/a.png", 145),
        ("test/1/z.bmp", 139),
    ]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels[number]).save(tmp_path / name)
    with pytest.raises(InputError, match="1 of the 2 test rows are copies"):
        split(images(tmp_path))


def test_copies_of_texts_and_sequences_stay_together(tmp_path):
    rng = np.random.default_rng(0)
    lines = ["".join(rng.choice([*"abcdef"], 40)) for _ in range(50)] * 2
    (tmp_path / "a.txt").write_text("\n".join(lines))
    steps = pd.DataFrame(np.tile(rng.normal(size=(200, 2)), (2, 1)), columns=["a", "b"])
    steps.assign(s=np.arange(400) // 4, y=np.arange(400) // 4 % 2).to_csv(tmp_path / "a.csv", index=False)
    for dataset in (text(tmp_path / "a.txt"), sequences(tmp_path / "a.csv", sequence="s", label="y")):
        role = split(dataset).role
        assert role[:50].tolist() == role[50:].tolist() and (role == Role.TEST).sum() == 20


def test_a_split_that_holds_nothing_out_is_refused():
    dataset = from_tensors(np.eye(4), [0, 1, 0, 1], client=[*"abcd"])
    with pytest.raises(InputError, match=r"data\.val_fraction=0 data\.test_fraction=0"):
        split(dataset, Auto())
    assert (split(dataset, Auto(), val_fraction=0, test_fraction=0).role == Role.TRAIN).all()


def test_indices_count_the_files_rows(tmp_path):
    (tmp_path / "a.csv").write_text("x,y,split\n0,a,test\n1,,train\n2,a,train\n3,b,train\n4,b,train\n5,,train\n")
    (tmp_path / "s.json").write_text('{"p": [1, 2, 5], "q": [4, 3]}')
    federation = split(
        table(tmp_path / "a.csv", label="y", scale="none"), FromFile(path=tmp_path / "s.json"), val_fraction=0
    )
    assert [federation.rows.take(federation.train[each])["x"].ravel().tolist() for each in (0, 1)] == [[2], [3, 4]]


@pytest.fixture
def trained(cli, tmp_path):
    noise(np.random.default_rng(0), 200).to_csv("a.csv", index=False)
    keys = "data=table data.label=y rounds=1 model=linear"
    assert cli(keys, "data.path=a.csv hydra.run.dir=first")[0] == 0
    return keys


def test_a_runs_split_is_refused_for_other_rows(cli, trained):
    pd.read_csv("a.csv").sample(frac=1, random_state=0).to_csv("b.csv", index=False)
    code, _, error = cli(trained, "data.path=b.csv partition=file partition.path=first")
    assert code == 2 and "made for other data" in error
    assert cli(trained, "data.path=a.csv data.scale=none partition=file partition.path=first")[0] == 0


def test_init_from_takes_the_split_of_its_source(cli, trained, tmp_path):
    assert cli(trained, "data.path=a.csv init_from=first/model.safetensors seed=1 hydra.run.dir=second")[0] == 0
    assert cli("-m", trained, "data.path=a.csv init_from=second seed=2,3 hydra.sweep.dir=third")[0] == 0
    assert cli("resume=second rounds=2")[0] == 0
    assert (
        cli("-m", trained, "data.path=a.csv init_from=second seed=2,3 hydra.sweep.dir=third allow_changed=[data]")[0]
        == 0
    )
    for folder in ("second", "third/seed-3"):
        assert (tmp_path / folder / "split.csv").read_bytes() == (tmp_path / "first/split.csv").read_bytes()


@pytest.mark.parametrize(
    "keys", ["partition.seed=1", "data.test_fraction=0.5", "data.holdout_clients=2", "data.path=b.csv"]
)
def test_init_from_refuses_to_score_rows_that_trained_its_source(cli, trained, keys):
    pd.read_csv("a.csv").sample(frac=0.9, random_state=0).to_csv("b.csv", index=False)
    code, _, error = cli(trained, "data.path=a.csv init_from=first", keys)
    assert code == 2 and "have trained init_from" in error


def test_init_from_other_data_keeps_its_own_split(cli, trained, tmp_path):
    noise(np.random.default_rng(1), 200).to_csv("b.csv", index=False)
    data = from_tensors(np.random.default_rng(2).normal(size=(90, 6)), np.arange(90) % 2)
    assert cli(trained, "data.path=b.csv init_from=first seed=1 hydra.run.dir=second")[0] == 0
    assert result_of(tmp_path / "second")["split_seed"] == 1
    assert run("init_from=first", "model=linear", "rounds=1", data=data, quiet=True).status == "finished"
