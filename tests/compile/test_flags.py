import subprocess
import sys

import orjson
import pytest
import torch

from tests.runs import ROOT

CRASH = "Detected that you are using FX to symbolically trace a dynamo-optimized function"
VERSION = tuple(map(int, torch.__version__.split(".")[:2]))


@pytest.fixture(scope="module")
def seen():
    done = subprocess.run(
        [sys.executable, "-m", "tests.compile.races"], cwd=ROOT, capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()
    return orjson.loads(done.stdout)


def test_a_trace_crashes_another_thread_without_the_patch_and_not_with_it(seen):
    assert (CRASH in seen["before"]["beside a trace"]) == (VERSION < (2, 14))
    assert seen["after"]["beside a trace"] == [2.0]


def test_a_compile_misleads_another_thread_without_the_patch_and_not_with_it(seen):
    assert seen["before"]["other's is_compiling"] == ((2, 13) <= VERSION < (2, 16))
    assert seen["after"]["other's is_compiling"] is False


def test_nothing_changes_within_one_thread(seen):
    for case in ("own is_compiling", "after", "misuse", "inside compile"):
        assert seen["after"][case] == seen["before"][case]
    assert CRASH in seen["after"]["misuse"]
    assert seen["after"]["inside compile"] == [2.0]
    assert seen["after"].get("scripted") == ([1.0] if VERSION < (2, 16) else None)


def test_it_leaves_alone_what_torch_has_fixed_and_can_be_called_twice(seen):
    fixed_in = {"_is_fx_tracing_flag": (2, 14), "_is_compiling_flag": (2, 16)}
    expected = [flag for flag, version in fixed_in.items() if version > VERSION]
    assert seen["flags"] == [expected, expected]
