"""Runs a script as a Python with vLLM's CPU build would: python -m THIS SCRIPT ARGUMENTS."""

import runpy
import sys

from tests.servers.inside import Hollow
from tests.servers.inside.vllm_engine import prepare

if __name__ == "__main__":
    Hollow("torchvision")
    prepare()
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()  # Another process would lack all this.
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
