"""Installs the package into a clean environment, and uses it from another folder: python tests/check_install.py

By default it installs a wheel built from the source archive. With `git`, it installs from this clone's git URL.
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
import venv
from importlib.metadata import version
from pathlib import Path

from examples import ROOT, commands, write_files


def main(source="wheel"):
    with tempfile.TemporaryDirectory() as scratch:
        work, python = Path(scratch, "work"), Path(scratch, "env/bin/python")
        work.mkdir()
        environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}

        def run(*arguments):
            ended = subprocess.run(arguments, cwd=work, env=environment, capture_output=True, text=True)
            if ended.returncode:
                sys.exit(f"{shlex.join(map(str, arguments))} failed:\n{ended.stdout}{ended.stderr}")

        package = f"git+{ROOT.as_uri()}"
        if source == "wheel":
            run(sys.executable, "-m", "build", "--outdir", scratch, ROOT)
            (package,) = Path(scratch).glob("*.whl")
        venv.create(python.parents[1], with_pip=True)
        run(python, "-m", "pip", "install", "--no-compile", f"torch=={version('torch').partition('+')[0]}", package)
        write_files(page := ROOT / "docs/extending.md", work)
        own = [shlex.split(line)[3:] for line in commands(page)]
        for arguments in (["algo=fedprox", "optimizer=sgd"], ["-m", "algo=fedavg,fedprox", "rounds=3"], own[-1]):
            run(python, "-m", "fl_experiments", *arguments)
        statuses = [json.loads(file.read_text())["status"] for file in work.glob("outputs/**/result.json")]
        assert statuses == ["finished"] * 4 and len(list(work.glob("outputs/*/report.html"))) == 1, statuses
    print(f"Installed from {source}: the main job, a sweep and a user's own parts all ran.")


if __name__ == "__main__":
    main(*sys.argv[1:])
