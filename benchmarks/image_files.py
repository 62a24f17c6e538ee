"""The time of an epoch on 50,000 image files, against that on the same pixels as arrays.

The two take turns, epoch by epoch, after a first epoch that is not counted. It fails if the files take over 1.3 times
the CPU time of the arrays.

Run: python benchmarks/image_files.py [OVERRIDE ...]
"""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from fl_experiments.app.config.composer import Composer, parse
from fl_experiments.app.planning import plan_run
from fl_experiments.app.run.build import PythonParts, build
from fl_experiments.app.run.build_data import forget_data, load_dataset

IMAGES = 50_000
EPOCHS = 7
KEYS = "model=mlp partition=iid partition.clients=100 clients_per_round=null local.batch_size=50 device=cpu"
ALL_TRAIN = "data.val_fraction=0 data.test_fraction=0"


def write_data(folder: Path) -> None:
    labels = np.arange(IMAGES) * 10 // IMAGES
    pixels = np.random.default_rng(0).integers(256, size=(IMAGES, 32, 32, 3), dtype=np.uint8)
    np.savez(folder / "arrays.npz", x=pixels.transpose(0, 3, 1, 2), y=labels)
    for number, (image, label) in enumerate(zip(pixels, labels, strict=True)):
        (folder / f"images/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"images/{label}/{number:05}.png")


def main() -> None:
    with tempfile.TemporaryDirectory() as place:
        folder = Path(place)
        os.environ["FL_EXPERIMENTS_CACHE"] = str(folder / "cache")
        write_data(folder)
        configs = {}
        for source, path in (("images", "images"), ("arrays", "arrays.npz")):
            keys = [f"data={source}", f"data.path={folder / path}", *KEYS.split(), *ALL_TRAIN.split(), *sys.argv[1:]]
            configs[source] = plan_run(Composer(), parse(keys)).job.config
        for cache in ("empty", "filled"):
            forget_data()
            began = time.perf_counter()
            load_dataset(configs["images"])
            print(f"Loading the files with the cache {cache}: {time.perf_counter() - began:.1f} s")
        trainers = {source: build(config, PythonParts())[0].trainer for source, config in configs.items()}
        times: dict[str, list[tuple[float, float]]] = {source: [] for source in trainers}
        for epoch in range(1, EPOCHS + 2):
            for source, trainer in trainers.items():
                cpu = time.process_time()
                wall = time.perf_counter()
                trainer.advance(epoch)
                times[source].append((time.process_time() - cpu, time.perf_counter() - wall))
    medians = {source: [*map(statistics.median, zip(*each[1:], strict=True))] for source, each in times.items()}
    for source, (cpu, wall) in medians.items():
        print(f"An epoch on {source}: {cpu:.2f} s of CPU time, {wall:.2f} s on the clock")
    cpu, wall = np.divide(medians["images"], medians["arrays"])
    difference = (trainers["images"].model.weights - trainers["arrays"].model.weights).abs().max()
    print(f"Ratio: {cpu:.2f} by CPU time, {wall:.2f} by the clock. The weights differ by {difference:.1g}.")
    sys.exit(int(cpu > 1.3))


if __name__ == "__main__":
    main()
