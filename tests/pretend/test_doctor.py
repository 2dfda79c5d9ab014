import subprocess
import sys

import orjson
import pytest

from tests.pretend.machine import environment


@pytest.mark.slow
def test_doctor_notices_that_the_kernels_compute_nothing():
    command = [sys.executable, "-m", "asyncdflash_cli", "doctor", "--json"]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    checks = orjson.loads(done.stdout)["checks"]
    (failed,) = (check for check in checks if check["status"] == "failed")
    assert (done.returncode, failed["name"]) == (1, "steps on cuda:0")
    assert "disagree" in failed["detail"]
