"""Each server's code runs in one process for the whole session, since it is slow to import."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.runs import ROOT
from tests.servers.cases import Cases, Refused

ENGINES = ROOT / ".tools/engines"
# The servers report nothing, download nothing, and listen on loopback only.
VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "PYTHONPATH": f"{ROOT}:{ENGINES}",
}


@contextmanager
def inside(module, folder):
    """Give a function that calls one of those in `inside/MODULE.py`."""
    if not (ENGINES / ".installed").exists():
        pytest.skip("needs `make setup-servers`")
    caches = dict.fromkeys(("XDG_CACHE_HOME", "XDG_CONFIG_HOME", "TRITON_HOME"), str(folder))
    reading, writing = os.pipe()
    child = subprocess.Popen(
        [sys.executable, "-m", f"tests.servers.inside.{module}", str(writing)],
        stdin=subprocess.PIPE,
        stdout=2,
        pass_fds=[writing],
        env=os.environ | VARIABLES | caches,
        cwd=folder,
        text=True,
    )
    os.close(writing)

    def call(name, *arguments):
        print(json.dumps([name, arguments]), file=child.stdin, flush=True)
        line = replies.readline()
        assert line, f"{module} ended with status {child.wait()}"
        if "error" in (reply := json.loads(line)):
            raise Refused(reply["error"])
        return reply["result"]

    with child, os.fdopen(reading) as replies:
        try:
            yield call
        finally:
            child.kill()


@pytest.fixture(scope="module")
def vllm_engine(tmp_path_factory):
    with inside("vllm_engine", tmp_path_factory.mktemp("vllm")) as call:
        yield call


@pytest.fixture(scope="module")
def vllm_line(tmp_path_factory):
    with inside("vllm_line", tmp_path_factory.mktemp("vllm")) as call:
        yield call


@pytest.fixture(scope="session")
def sglang(tmp_path_factory):
    with inside("sglang_models", tmp_path_factory.mktemp("sglang")) as call:
        yield call


@pytest.fixture(scope="session")
def cases(tmp_path_factory):
    return Cases(tmp_path_factory.mktemp("cases"))
