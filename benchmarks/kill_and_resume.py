"""Kills runs with SIGKILL at random moments, and checks that each resumes to the result of an unbroken run."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event

from fl_experiments import run

CONFIGS = {
    "fedprox": "algo=fedprox server_optimizer=adam",
    "scaffold": "algo=scaffold client_state.memory_mb=0.1",  # most of its client state is spilled to disk
    "fedlabels": "algo=fedlabels algo.burn_in=3 algo.threshold=0.3 algo.student_steps=3",
    "private": "privacy=central privacy.noise=0.5",
    "fedproto": "algo=fedproto compression=top_k client_state.memory_mb=0",
}


def kill(arguments: list[str], folder: Path, round: int, delay: float) -> int:
    """Kill the run a moment after it has recorded the round, and give the number of rounds that it had by then."""
    lines = folder / "metrics.jsonl"
    command = [sys.executable, "-m", "fl_experiments", *arguments, f"hydra.run.dir={folder}"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None and not (lines.exists() and lines.read_bytes().count(b"\n") >= round):
            time.sleep(0.002)
        time.sleep(delay)
        process.kill()
    result = folder / "result.json"  # a kill before the first round can come before this is written
    if result.exists() and json.loads(result.read_text())["status"] != "interrupted":
        raise SystemExit(f"{folder} ended before it was killed. Raise --rounds.")
    return lines.read_bytes().count(b"\n")


def metrics(folder: Path) -> list[dict[str, float]]:
    """Without the timings, which no two runs share."""
    rounds = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [{name: value for name, value in each.items() if not name.startswith("time/")} for each in rounds]


def faults(folder: Path, unbroken: Path, rounds: int) -> list[str]:
    found = ["model"] * ((folder / "model.safetensors").read_bytes() != (unbroken / "model.safetensors").read_bytes())
    found += ["metrics"] * (metrics(folder) != metrics(unbroken))
    records = [
        record
        for file in (folder / "tensorboard").glob("*tfevents*")
        for record in RawEventFileLoader(str(file)).Load()
    ]
    events = map(Event.FromString, records)
    steps = [event.step for event in events if any(value.tag == "1_accuracy/test" for value in event.summary.value)]
    return found + ["tensorboard"] * (steps != list(range(1, rounds + 1)))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path)
    options = parser.parse_args()
    rng, output, failed = random.Random(options.seed), options.output or Path(tempfile.mkdtemp()), 0
    for number in range(options.kills):
        name = list(CONFIGS)[number % len(CONFIGS)]
        # Frequent checkpoints, so that many kills land inside one.
        arguments = [*CONFIGS[name].split(), f"rounds={options.rounds}", "checkpoint.every=2", "device.threads=1"]
        if not (output / name).exists():
            run(*arguments, folder=output / name, quiet=True)
        folder = output / f"{name}-{number}"
        reached = kill(arguments, folder, rng.randrange(options.rounds // 2), rng.uniform(0, 0.03))
        run(f"resume={folder}", quiet=True)
        wrong = faults(folder, output / name, options.rounds)
        failed += bool(wrong)
        print(
            f"{name:<10} killed after round {reached:>3}: {'differs in ' + ', '.join(wrong) if wrong else 'identical'}",
            flush=True,
        )
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
