"""The package as users get it: from a wheel and from a git URL, outside the checkout."""

import os
import subprocess
import sys

import orjson
import pytest

from tests.runs import ROOT


@pytest.mark.parametrize("source", [pytest.param("wheel", marks=pytest.mark.slow), "git"])
def test_trains_once_installed(source, tiny_run, tmp_path):
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    pip, package = [sys.executable, "-m", "pip", "--quiet"], f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, package], check=True)
        (package,) = tmp_path.glob("*.whl")
    site = tmp_path / "site"
    subprocess.run([*pip, "install", "--no-deps", "--target", site, package], check=True)
    names = {path.name for path in site.iterdir() if path.suffix != ".dist-info"}
    assert names == {"asyncdflash", "asyncdflash_cache", "asyncdflash_cli", "bin"}

    def run(*command):
        environment = os.environ | {"PYTHONPATH": str(site)}
        return subprocess.check_output([sys.executable, *command], cwd=tmp_path, env=environment)

    assert str(site).encode() in run("-c", "import asyncdflash; print(asyncdflash.__file__)")
    arguments = tiny_run.but({"compile.enabled": True}).arguments
    assert orjson.loads(run(site / "bin/asyncdflash", *arguments, "--json"))["status"] == "finished"
    assert (tiny_run.out / "drafter/model.safetensors").exists()
    assert (
        orjson.loads(run(site / "bin/asyncdflash", "report", tiny_run.out, "--json"))["steps"] == 8
    )
