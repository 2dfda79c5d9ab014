"""This module starts one copy of vLLM, talks to it, and leaves nothing of it behind."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

import orjson
import psutil

from asyncdflash.base.errors import RunError, printable
from asyncdflash.base.process import how_it_ended
from asyncdflash.generate.engines.vllm import worker

# vLLM would take torchrun's variables for its own, and join our processes.
_TORCHRUN = re.compile(r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|MASTER_\w+|TORCHELASTIC_\w+")
_ERROR = re.compile(r"\b\w*(?:Error|Exception): .*")
_LOG_BYTES = 2**16


def environment(python: str, cards: list[str]) -> dict[str, str]:
    """Return the variables for a vLLM on these cards, or on the CPU if there are none."""
    variables = {key: value for key, value in os.environ.items() if not _TORCHRUN.fullmatch(key)}
    if python != sys.executable:
        variables.pop("PYTHONPATH", None)  # It may hold our torch, which is not vLLM's.
    if variables.get("PYTORCH_CUDA_ALLOC_CONF") == "expandable_segments:True":
        del variables["PYTORCH_CUDA_ALLOC_CONF"]  # We set it, for training's changing shapes.
    # It reports to nobody, and its processes meet on loopback. The user's own settings win.
    defaults = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    defaults["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    if not cards:  # One process that uses every core starts sooner, and keeps none idle.
        defaults |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    path = os.pathsep.join([os.path.dirname(python), variables.get("PATH", os.defpath)])
    return defaults | variables | {"CUDA_VISIBLE_DEVICES": ",".join(cards), "PATH": path}


class VllmProcess:
    """This is the parent's end of one copy of vLLM. Its messages arrive in `inbox`, with itself."""

    def __init__(
        self, python: str, options: dict[str, Any], cards: list[str], inbox: SimpleQueue[Any]
    ) -> None:
        self.pending = 0  # requests that it has not answered
        self._python, self._log = python, tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [python, worker.__file__, json.dumps(options)],  # orjson refuses a Latin-1 path.
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=environment(python, cards),
            start_new_session=True,  # Ctrl-C is for us, and its group can be ended as one.
        )
        threading.Thread(target=self._listen, args=(inbox,), name="vLLM", daemon=True).start()

    def send(self, request: dict[str, Any]) -> None:
        """Give it one more request."""
        assert self._process.stdin
        self.pending += 1
        with suppress(BrokenPipeError):  # `require_alive` reports the death.
            self._process.stdin.write(orjson.dumps(request, option=orjson.OPT_APPEND_NEWLINE))
            self._process.stdin.flush()

    def last_words(self) -> str:
        """Return the last line of its log, without the prefix that vLLM gives each."""
        return printable(["", *self._lines()][-1].rpartition("] ")[2][:70])

    def require_alive(self) -> None:
        """If it has ended, raise the errors in its log, and save that."""
        if (status := self._process.poll()) is None:
            return
        lines = self._lines()
        errors = [*dict.fromkeys(found[0] for found in map(_ERROR.search, lines) if found)]
        with tempfile.NamedTemporaryFile(prefix="vllm-", suffix=".log", delete=False) as copy:
            copy.write(os.pread(self._log.fileno(), os.fstat(self._log.fileno()).st_size, 0))
        said = "".join(f"\n  {printable(line[:600])}" for line in errors[-4:] or lines[-4:])
        raise RunError(
            f"vLLM, in {self._python}, {how_it_ended(status)}:{said}\nIts log is {copy.name}. "
            "Mend that and run the same command, or pass --set generate.engine=transformers"
        )

    def stop(self) -> None:
        """Ask it to end."""
        assert self._process.stdin
        with suppress(BrokenPipeError):
            self._process.stdin.close()

    def wait(self) -> None:
        """Wait until all its processes have gone, and their memory with them."""
        deadline = time.monotonic() + worker.SECONDS_TO_END
        while len(self._members()) > 1 and time.monotonic() < deadline:  # One is its guard.
            time.sleep(0.05)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        while self._members():
            time.sleep(0.05)
        self._log.close()

    def _members(self) -> list[psutil.Process]:
        members = []
        for one in psutil.process_iter():
            with suppress(OSError, psutil.Error):
                if os.getpgid(one.pid) == self._process.pid and one.status() != "zombie":
                    members.append(one)
        return members

    def _lines(self) -> list[str]:
        start = max(0, os.fstat(self._log.fileno()).st_size - _LOG_BYTES)
        text = os.pread(self._log.fileno(), _LOG_BYTES, start).decode(errors="replace")
        return [line.strip() for line in text.splitlines() if line.strip()]

    def _listen(self, inbox: SimpleQueue[Any]) -> None:
        assert self._process.stdout
        with self._process.stdout as results:
            for line in results:
                with suppress(ValueError):  # Python's start-up may print, and a kill may tear.
                    inbox.put((self, orjson.loads(line)))
