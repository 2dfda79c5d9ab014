"""Every kernel that Inductor generates for the CUDA path, run by Triton's interpreter."""

import subprocess
import sys

import orjson
import pytest

from tests.pretend.machine import ROOT, environment

SLOW = pytest.mark.slow


@pytest.mark.timeout(2400)
@pytest.mark.parametrize(
    ("case", "tolerance", "templates"),
    [
        pytest.param("dflash2", 1e-4, 2, marks=SLOW),
        ("dflash", 1e-4, 2),
        pytest.param("dspark", 1e-4, 2, marks=SLOW),
        pytest.param("lilicorr", 1e-4, 2, marks=SLOW),
        pytest.param("qwen3", 1e-4, 1, marks=SLOW),
        pytest.param("gemma3", 1e-4, 1, marks=SLOW),
        pytest.param("hybrid", 1e-4, 1, marks=SLOW),
        pytest.param("experts", 1e-4, 1, marks=SLOW),
        pytest.param("half-attention", 2e-3, 2, marks=SLOW),
    ],
)
def test_the_generated_kernels_give_what_the_cpu_gives(case, tolerance, templates, tmp_path):
    variables = environment(FAKE_REAL=1, TRITON_INTERPRET=1, TORCHINDUCTOR_CACHE_DIR=tmp_path)
    command = [sys.executable, "-m", "tests.pretend.interpret", case]
    done = subprocess.run(command, env=variables, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    report = orjson.loads(done.stdout)
    # Flex attention's forward kernel, and its backward one, come from templates.
    assert sum("_tem_" in name for name in report["kernels"]) >= templates
    assert all(error < tolerance for error in report["errors"].values()), report["errors"]
