import os
import sys
from contextlib import closing
from pathlib import Path

from asyncdflash.programs import Program

HOLDER = """
import time
from multiprocessing import shared_memory
memory = shared_memory.SharedMemory(create=True, size=64)
print(memory.name, flush=True)
time.sleep(600)
"""


def test_a_program_that_was_killed_leaves_no_shared_memory(tmp_path):
    """As in a server, the memory is a worker's, which outlives the main process."""
    words = ["bash", "-c", '"$@" & wait', "bash", sys.executable, "-c", HOLDER]
    with (
        (tmp_path / "log").open("wb") as log,
        closing(Program(words, os.environ, log, piped=True)) as program,
        program.process.stdin,
        program.process.stdout as said,
    ):
        memory = Path("/dev/shm", said.readline().decode().strip())
        program.process.kill()
        assert memory.is_file()
    assert not memory.exists()
