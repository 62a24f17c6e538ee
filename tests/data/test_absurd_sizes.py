"""A size that would fill the memory is refused before anything is allocated."""

import pytest
from PIL import Image

from fl_experiments import InputError
from tests.built_in import images
from tests.helpers import trainer

HUGE = 10**30
SYNTHETIC = "data=synthetic data.on_demand=true"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (f"data=synthetic data.clients={HUGE}", "data.clients .* 10,000,000"),
        (f"data=synthetic data.rows={HUGE}", "data.rows .* 100,000,000"),
        (f"data=synthetic data.features={HUGE}", "data.features .* 10,000,000"),
        (f"data=synthetic data.classes={HUGE}", "data.classes .* 100,000"),
        ("data=synthetic data.clients=100000 data.rows=100000", "data.clients × data.rows.* 100,000,000"),
        ("data=synthetic data.rows=1000 data.features=1000000", "data.features.* 2,000,000,000"),
        (f"{SYNTHETIC} data.rows=1000000 data.features=100000", "data.rows × data.features.* 2,000,000,000"),
        (f"{SYNTHETIC} data.rows=1000000 data.classes=100000", "data.rows × data.classes.* 2,000,000,000"),
        (f"{SYNTHETIC} data.features=1000000 data.classes=100000", "data.features × data.classes.* 2,000,000,000"),
        (f"data=arrays data.classes={HUGE}", "data.classes .* 100,000"),
        (f"data=table data.header_row={HUGE}", "data.header_row .* 100,000,000"),
        ("data=images data.size=[8,100000]", "data.size .* 16384"),
        (f"partition.clients={HUGE}", "partition.clients.* 10,000,000"),
        (f"partition=quantity partition.min_rows=0 partition.clients={HUGE}", "partition.clients.* 10,000,000"),
        ("partition=iid partition.clients=1000000", "partition.clients.* at most 1,43. clients"),
        (f"partition=dirichlet partition.min_rows={HUGE}", "partition.min_rows.* at most 71 each"),
        (f"partition=shards partition.shards_per_client={HUGE}", "partition.shards_per_client.* at most 71 each"),
        (f"data.holdout_clients={HUGE}", "data.holdout_clients.* 20 clients"),
    ],
)
def test_the_message_names_the_key_and_the_limit(overrides, message):
    with pytest.raises(InputError, match=message):
        trainer(overrides)


def test_images_too_large_for_a_batch(tmp_path):
    for name in ("a/1.png", "a/2.png", "b/1.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("RGB", (2, 2)).save(tmp_path / name)
    with pytest.raises(InputError, match=r"2,000,000,000.*data\.size"):
        images(tmp_path, size=16384)
