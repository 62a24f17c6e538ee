import os
import subprocess

import pytest
from torch.utils import backend_registration

from tests.helpers import DEVICE, ROOT, command


@pytest.mark.skipif(not hasattr(backend_registration, "_DummyBackendModule"), reason="this torch has no Python devices")
@pytest.mark.skipif(DEVICE != "cpu", reason="the checks run in this process")
def test_the_checks_pass_on_the_standin():
    arguments = command("-q", "-p", "no:cacheprovider", "--tb=short", "tests/devices", module="pytest")
    environment = os.environ | {"FL_EXPERIMENTS_TEST_DEVICE": "standin"}
    done = subprocess.run(arguments, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout + done.stderr
