"""One run on two nodes, which are network namespaces of this machine. It needs Linux, iproute2 and root.

The second node is killed in the middle. The first must end with a message, and the run must resume on both to the model
of one process. The nodes work in different folders, as if they shared no file system.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
from safetensors.torch import load_file

from fl_experiments import run

CONFIG = "algo=scaffold model.norm=batch device=cpu device.dtype=float64 checkpoint.every=1"
NODES = [f"fl{os.getpid()}n{number}" for number in range(2)]
"""The names of the namespaces, and of their ends of the cable between them."""
ADDRESSES = ["192.0.2.1", "192.0.2.2"]


def ip(line: str) -> None:
    subprocess.run(["ip", *line.split()], check=True)


@contextmanager
def network() -> Iterator[None]:
    """Two namespaces that reach each other and nothing else."""
    with ExitStack() as stack:
        for node in NODES:
            ip(f"netns add {node}")
            stack.callback(ip, f"netns delete {node}")
        ip(f"link add {NODES[0]} netns {NODES[0]} type veth peer name {NODES[1]} netns {NODES[1]}")
        for node, address in zip(NODES, ADDRESSES, strict=True):
            for line in (f"address add {address}/24 dev {node}", f"link set {node} up", "link set lo up"):
                ip(f"-n {node} {line}")
        yield


def kill(launcher: subprocess.Popen[bytes]) -> None:
    """All of a node's processes, without warning."""
    with suppress(psutil.NoSuchProcess):
        if launcher.poll() is None:
            parent = psutil.Process(launcher.pid)
            for process in (parent, *parent.children(recursive=True)):
                process.kill()
    launcher.wait()


@contextmanager
def started(folder: Path, overrides: str, port: int) -> Iterator[list[subprocess.Popen[bytes]]]:
    """torchrun on each node, whose output goes to `output` in the node's own folder."""
    with ExitStack() as stack:
        launchers = []
        for number, node in enumerate(NODES):
            (folder / node).mkdir(exist_ok=True)
            command = ["ip", "netns", "exec", node, sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
            command += [f"--node-rank={number}", f"--master-addr={ADDRESSES[0]}", f"--master-port={port}"]
            command += ["-m", "fl_experiments", *overrides.split()]
            environment = os.environ | {"GLOO_SOCKET_IFNAME": node, "OMP_NUM_THREADS": "1"}
            output = stack.enter_context((folder / node / "output").open("w"))
            launchers.append(
                subprocess.Popen(command, cwd=folder / node, env=environment, stdout=output, stderr=output)
            )
            stack.callback(kill, launchers[-1])
        yield launchers


def require(holds: bool, failure: str, folder: Path) -> None:
    if not holds:
        raise SystemExit("\n".join([*((folder / node / "output").read_text() for node in NODES), failure]))


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch, network():
        folder, rounds = Path(scratch), 30
        ours = folder / NODES[0] / "run"
        with started(folder, f"{CONFIG} rounds={rounds} hydra.run.dir=run", 29500) as (first, second):
            while not (ours / "metrics.jsonl").exists() or (ours / "metrics.jsonl").read_text().count("\n") < 5:
                require(first.poll() is None and second.poll() is None, "A node ended early.", folder)
                time.sleep(0.01)
            began = time.monotonic()
            kill(second)
            require(first.wait(120) != 0, "The first node did not fail.", folder)
        result = json.loads((ours / "result.json").read_text())
        message = f"Error: {result.get('error')}"
        require(message in (folder / NODES[0] / "output").read_text(), "The first node gave no message.", folder)
        print(f"The second node was killed after round {result['rounds']} of {rounds}.")
        print(f"The first ended {time.monotonic() - began:.1f} s later with:\n  {message}")

        with started(folder, "resume=run", 29501) as launchers:
            require(all(each.wait(600) == 0 for each in launchers), "The run did not resume.", folder)
        alone = run(*CONFIG.split(), f"rounds={rounds}", folder=folder / "alone", quiet=True).folder
        models = [load_file(each / "model.safetensors") for each in (ours, alone)]
        difference = max(float((models[0][name] - tensor).abs().max()) for name, tensor in models[1].items())
        print(f"Resumed on both nodes, its model differs from that of one process by at most {difference:.1e}.")
        require(difference < 1e-9, "That is more than rounding.", folder)


if __name__ == "__main__":
    main()
