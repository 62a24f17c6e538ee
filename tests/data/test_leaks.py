"""Held-out rows stay unseen. Where the labels are noise, an honest score is chance."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from sklearn.ensemble import ExtraTreesClassifier

from fl_experiments import InputError, from_tensors, load_model, run, sweep
from fl_experiments.data.partitions import Iid
from fl_experiments.data.roles import Role, Splitting
from fl_experiments.data.splitting import federate
from tests.built_in import Auto, FromFile, Natural, arrays, images, sequences, table, text
from tests.data.sources.helpers import whole
from tests.helpers import ROOT, result_of


def split(dataset, partition=None, **keys):
    return federate(dataset, partition or Iid(clients=4), Splitting(**keys), 0)


def memorised_accuracy(federation):
    """The held-out accuracy of trees that learn their training rows by heart, and so find any leak."""
    trains = federation.role == Role.TRAIN
    batch = whole(federation.rows)
    x = batch["x"].numpy()
    y = batch["y"].numpy()
    trees = ExtraTreesClassifier(8, random_state=0).fit(x[trains], y[trains])
    return np.mean(trees.predict(x[~trains]) == y[~trains])


def noise(rng, subjects=400, visits=1, copies=1, by_label=False, subject=None, subject_number=None, number=None):
    """A table whose labels are noise.

    The last three arguments name further columns: the subject as text, the subject as a number, and a row number.
    """
    y = rng.integers(2, size=subjects)
    if by_label:
        y = np.sort(y)
    x = np.repeat(rng.normal(size=(subjects, 6)), visits, 0) + 0.05 * rng.normal(size=(subjects * visits, 6))
    columns = {f"f{position}": column for position, column in enumerate(x.round(3).T)}
    columns["y"] = np.repeat(y, visits)
    ids = 1000 + np.repeat(range(subjects), visits)
    if subject:
        columns[subject] = [f"S{subject_id}" for subject_id in ids]
    if subject_number:
        columns[subject_number] = ids
    columns = {name: np.repeat(column, copies) for name, column in columns.items()}
    if number:
        columns[number] = 7 + 2 * np.arange(len(x) * copies)
    return pd.DataFrame(columns)


def save_csv(frame, path):
    """Several times as fast as pandas."""
    pyarrow.csv.write_csv(pa.Table.from_pandas(frame, preserve_index=False, nthreads=1), path)
    return path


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
    rng = np.random.default_rng(seed)
    folder = tmp_path_factory.mktemp("noise")
    frame = noise(rng, 400, visits, copies, by_label, number=number, **{kind: name})
    if shuffled:
        frame = frame.sample(frac=1, random_state=seed)
    if test_file:
        is_test = rng.random(len(frame)) < 0.25
        files = [save_csv(frame[~is_test], folder / "a.csv"), save_csv(frame[is_test], folder / "b.csv")]
    else:
        files = [save_csv(frame, folder / "a.csv")]
    keys = {role: name} if role else {}
    try:
        dataset = table(*files, label="y", **keys)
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
    elif form == "sparse":
        x = x * (rng.random(x.shape) < 0.05)
    elif form == "one-hot":
        x = np.eye(levels)[x].reshape(2000, -1)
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
    files = {f"train/{n % 2}/{n:03}.png": n for n in range(140)} | {"test/0/a.png": 145, "test/1/z.bmp": 139}
    for name, number in files.items():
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


SMALL = ("rounds=1", "model=linear", "partition.clients=4", "local.batch_size=40", "engine=loop")
TABLE = " ".join(["data=table", "data.label=y", *SMALL])
ROWS = noise(np.random.default_rng(0), 200)


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """The folder of a run on `ROWS`, which lie beside it as a.csv. No test changes either."""
    folder = tmp_path_factory.mktemp("source")
    file = save_csv(ROWS, folder / "a.csv")
    return run(*TABLE.split(), f"data.path={file}", folder=folder / "first", quiet=True).folder


@pytest.fixture
def same_data(first):
    """The overrides of that run."""
    return f"{TABLE} data.path={first.parent / 'a.csv'}"


def test_a_runs_split_is_refused_for_other_rows(cli, first, same_data):
    its_split = f"partition=file partition.path={first}"
    keys = same_data.replace("partition.clients=4", its_split)
    save_csv(ROWS.sample(frac=1, random_state=0), "b.csv")
    code, _, error = cli(keys, "data.path=b.csv")
    assert code == 2 and "made for other data" in error
    assert cli(keys, "data.scale=none")[0] == 0


@pytest.mark.usefixtures("without_drawing")
def test_init_from_takes_the_split_of_its_source(cli, first, same_data):
    assert cli(same_data, f"init_from={first}/model.safetensors seed=1 hydra.run.dir=second")[0] == 0
    from_second = f"-m {same_data} init_from=second seed=2,3 hydra.sweep.dir=third hydra.launcher.processes=1"
    assert cli(from_second)[0] == 0
    assert cli("resume=second rounds=2")[0] == 0
    assert cli(from_second, "allow_changed=[data]")[0] == 0
    for folder in ("second", "third/seed-3"):
        assert Path(folder, "split.csv").read_bytes() == (first / "split.csv").read_bytes()


@pytest.mark.parametrize(
    "keys", ["partition.seed=1", "data.test_fraction=0.5", "data.holdout_clients=2", "data.path=b.csv"]
)
def test_init_from_refuses_to_score_rows_that_trained_its_source(cli, first, same_data, keys):
    save_csv(ROWS.sample(frac=0.9, random_state=0), "b.csv")
    code, _, error = cli(same_data, f"init_from={first}", keys)
    assert code == 2 and "have trained init_from" in error


def test_init_from_other_data_keeps_its_own_split(cli, first):
    save_csv(noise(np.random.default_rng(1), 200), "b.csv")
    assert cli(TABLE, f"data.path=b.csv init_from={first} seed=1 hydra.run.dir=second")[0] == 0
    assert result_of(Path("second"))["split_seed"] == 1
    data = from_tensors(np.random.default_rng(2).normal(size=(90, 6)), np.arange(90) % 2)
    assert run(f"init_from={first}", *SMALL, data=data, quiet=True).status == "finished"


def as_dataset(frame, tmp_path, **keys):
    return table(save_csv(frame, tmp_path / "a.csv"), label="y", **keys)


@pytest.mark.parametrize("change", ["source", "clock", "float32", "coarse"])
def test_copies_that_differ_in_something_incidental_stay_together(tmp_path, change):
    rng = np.random.default_rng(0)
    x = rng.choice([*"abcd"], (300, 7)) if change == "coarse" else rng.normal(size=(300, 12))
    frame = pd.DataFrame(x).add_prefix("f")
    y = rng.integers(2, size=300)
    copies = []
    for name in "abc":
        copy = frame
        if change == "source":
            copy = frame.assign(source=name)
        elif change == "clock":
            copy = frame.assign(exported=rng.random(300))
        elif change == "float32" and name == "b":
            copy = frame.astype("float32").astype(float)
        copies.append(copy.assign(y=y))
    assert memorised_accuracy(split(as_dataset(pd.concat(copies), tmp_path))) < 0.62


@pytest.mark.parametrize("name", ["record", "encounter_number", "timestamp", "time", "index"])
def test_counters_and_clocks_are_left_out(tmp_path, name):
    rng = np.random.default_rng(0)
    frame = noise(rng, by_label=True)
    if name == "timestamp":
        frame[name] = 1700000000 + rng.integers(50, size=400).cumsum()
    elif name == "time":
        frame[name] = np.arange(400) / 2
    elif name == "index":
        frame[name] = np.arange(400) % 200
    else:
        frame[name] = np.sort(rng.choice(10**6, 400, replace=False))
        frame = frame.sample(frac=1, random_state=0)
    assert memorised_accuracy(split(as_dataset(frame, tmp_path))) < 0.62


def test_a_sorted_measurement_is_kept_or_asked_about(tmp_path):
    rng = np.random.default_rng(0)
    income, age = np.sort(rng.choice(10**6, 900, replace=False)), np.sort(rng.integers(18, 80, 900))
    frame = pd.DataFrame({"income": income, "age": age, "born": 2020 - age, "y": rng.integers(2, size=900)})
    assert split(as_dataset(frame, tmp_path)).spec.shape == (3,)
    frame = frame[["income"]].assign(y=income > 400_000)
    with pytest.raises(InputError, match=r"data\.numeric=\[income\]"):
        split(as_dataset(frame, tmp_path))
    assert memorised_accuracy(split(as_dataset(frame, tmp_path, numeric=["income"]))) > 0.95


def test_patients_on_both_sides_of_given_marks_or_in_arrays_are_refused(tmp_path):
    frame = noise(np.random.default_rng(0), 100, 2, subject="patient_id").assign(split=["train", "test"] * 100)
    with pytest.raises(InputError, match=r"data\.group=patient_id"):
        split(as_dataset(frame, tmp_path))
    np.savez(tmp_path / "a.npz", x=frame.iloc[:, :6], y=frame["y"], patient_id=np.arange(200) // 2)
    with pytest.raises(InputError, match=r"data\.group=patient_id"):
        split(arrays(tmp_path / "a.npz"))
    assert memorised_accuracy(split(arrays(tmp_path / "a.npz", group="patient_id"))) < 0.7


def test_ids_that_start_anew_in_each_file_and_stock_answers_are_no_leak(tmp_path):
    rng = np.random.default_rng(0)
    for name, rows in (("a", 900), ("b", 300)):
        frame = noise(rng, rows).assign(id=np.arange(rows))
        frame.loc[rng.random(rows) < 0.05, "f0":"f5"] = 3.0
        frame.to_csv(tmp_path / f"{name}.csv", index=False)
    assert (split(table(tmp_path / "a.csv", tmp_path / "b.csv", label="y")).role == Role.TEST).sum() == 300


@pytest.mark.parametrize(("name", "share"), [("is_holdout", 0.2), ("in_test", 0.2), ("is_valid", 0.9), ("train", 0.4)])
def test_flags_in_doubt_are_refused_with_keys_that_work(tmp_path, name, share):
    frame = noise(np.random.default_rng(0)).assign(**{name: (np.arange(400) < 400 * share).astype(int)})
    with pytest.raises(InputError, match=r"data\.marks=false"):
        as_dataset(frame, tmp_path)
    assert [split(as_dataset(frame, tmp_path, marks=marks)).spec.shape for marks in (True, False)] == [(6,), (7,)]


@pytest.mark.parametrize("more", ["", "data.allow_repeats=true", "data.path=b.csv data.allow_repeats=true"])
def test_no_key_lets_a_plain_source_pass_for_private(cli, first, same_data, more):
    save_csv(ROWS[:150], "b.csv")
    code, _, error = cli(same_data, f"data.scale=none init_from={first} privacy=example privacy.noise=5", more)
    assert code == 2 and "init_from=" in error


def test_a_source_of_an_earlier_release_is_known_by_its_file(cli):
    stored = ROOT / "tests/fixtures/format_2/x_val"
    keys = f"data=arrays data.path={stored / 'data.npz'} partition.clients=3 model.hidden=[3] init_from={stored}"
    assert "without privacy" in cli(keys, "privacy=example data.scale_targets=false")[2]
    assert cli(keys, "seed=5 rounds=1 engine=loop hydra.run.dir=on")[0] == 0
    assert result_of(Path("on"))["split_seed"] == 0


def test_a_model_that_a_run_hands_out_keeps_its_history(tmp_path):
    rng = np.random.default_rng(0)
    data = from_tensors(rng.normal(size=(200, 6)), rng.integers(2, size=200))
    first = run(*SMALL, data=data, folder=tmp_path / "first", quiet=True)
    keys = [key for key in SMALL if key != "model=linear"]
    for number, model in enumerate((first.model, load_model(first.folder))):
        again = run(*keys, "seed=3", model=model, data=data, folder=tmp_path / str(number), quiet=True)
        assert again.result["fingerprint"] == first.result["fingerprint"]
    with pytest.raises(InputError, match="without privacy"):
        sweep(
            *keys,
            "privacy=example",
            "privacy.noise=5",
            "seed=0,1",
            model=first.model,
            data=data,
            folder=tmp_path / "s",
            quiet=True,
        )


def test_the_private_rows_are_no_public_table(cli, first, same_data):
    private = f"{same_data} privacy=example privacy.noise=5"
    for file in (first.parent / "a.csv", save_csv(ROWS[:5], "some.csv")):
        code, _, error = cli(private, f"data.fit_path={file}")
        assert code == 2 and "rows of the private data" in error
    save_csv(noise(np.random.default_rng(1), 5), "other.csv")
    assert cli(private, "data.fit_path=other.csv")[0] == 0
