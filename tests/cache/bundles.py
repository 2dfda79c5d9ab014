"""Fake compiled code, and other processes that use a cache."""

import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

from asyncdflash_cache import Cache, key_of

ROOT = Path(__file__).parents[2]
FIELDS = {"torch": "2.13.0", "isa": "avx2", "drafter.hidden_size": "576"}
OTHER = {**FIELDS, "torch": "2.11.0"}
KEY = key_of(FIELDS)
FILES = {"ab/kernel.so": b"\x7fELF" + bytes(range(256)) * 8, "graph.py": b"x = 1\n"}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return [folder / name for name in files]


def contents(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def build(root, fields=FIELDS, files=FILES):
    cache = Cache(root)
    with cache.open(fields) as entry:
        entry.publish(write(entry.folder, files))
    return cache


def served(cache, fields=FIELDS, remote=None):
    """The files that a run would start with, or None on a miss."""
    with cache.open(fields, remote) as entry:
        return contents(entry.folder) if entry.found else None


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


def wait_until(condition, seconds=60):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end, "gave up waiting"
        time.sleep(0.05)


_PRELUDE = """
import logging, os, signal, sys
from pathlib import Path
from asyncdflash_cache import Cache, Remote
from tests.cache.bundles import *
logging.basicConfig(level=logging.INFO, stream=sys.stdout, format="%(levelname)s %(message)s")
"""


def start(script, *arguments, under=()):
    """Run `script` in a new process, with pipes for a test to steer it by."""
    return subprocess.Popen(
        [*under, sys.executable, "-uc", _PRELUDE + textwrap.dedent(script), *map(str, arguments)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env={
            **os.environ,
            "PYTHONPATH": ":".join(str(ROOT / one) for one in (".", "cache", "cli")),
        },
    )
