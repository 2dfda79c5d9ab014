"""Sets up and ends our own processes, and redirects what they say."""

import faulthandler
import gc
import io
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn, TextIO

_TUNED = {
    "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",  # Changing shapes fragment it otherwise.
    # On a CPU each large tensor is new memory, whose small pages can cost a quarter of a step.
    "THP_MEM_ALLOC_ENABLE": "1",
    # From 2.13 torch builds some eager CUDA kernels as it meets their sizes, which is after warmup.
    "TORCH_DISABLE_NATIVE_JIT": "1",
}
_QUIET = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TRANSFORMERS_VERBOSITY": "error"}


def stop_signals() -> list[signal.Signals]:
    """The signals beside Ctrl-C's that ask us to stop. Under nohup, SIGHUP is not among them."""
    ignored = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGTERM] if ignored else [signal.SIGTERM, signal.SIGHUP]


class _Unfailing(io.FileIO):
    """A descriptor that drops what it cannot write, as when its terminal or its pipe is gone."""

    def write(self, content: Any) -> int:
        try:
            return super().write(content)
        except OSError:
            return len(content)


def _unwind(number: int, _: object) -> NoReturn:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # A closed terminal's shell sends a second one.
    sys.exit(128 + number)


def set_up() -> None:
    """Set up standard error, the collector, the allocator and signals, before torch is imported."""
    # No work is lost for want of somewhere to show its progress.
    raw = io.BufferedWriter(_Unfailing(2, "w", closefd=False))
    sys.stderr = io.TextIOWrapper(raw, sys.stderr.encoding, "backslashreplace", line_buffering=True)
    faulthandler.enable()
    # torch and transformers make millions of objects that never die. Looking for cycles among
    # them every 700 allocations, and again at exit, costs seconds.
    gc.set_threshold(200_000)
    # torch may read these as it is imported. The allocator's has a second name, which wins.
    for name, value in _TUNED.items():
        if not (name == "PYTORCH_CUDA_ALLOC_CONF" and "PYTORCH_ALLOC_CONF" in os.environ):
            os.environ.setdefault(name, value)
    # Unwind as on Ctrl-C, so that locks and partial files are cleaned up.
    for number in stop_signals():
        signal.signal(number, _unwind)


def quieten_libraries() -> None:
    """Hide the libraries' bars and advice, which would bury ours. A user's own settings win."""
    for name, value in _QUIET.items():
        os.environ.setdefault(name, value)


def environment_for(program: str) -> dict[str, str]:
    """The variables for a server's program: the user's, without those that we set for ourselves."""
    ours, folder = _TUNED | _QUIET, os.path.dirname(program)
    variables = {name: value for name, value in os.environ.items() if ours.get(name) != value}
    if folder != os.path.dirname(sys.executable):
        variables.pop("PYTHONPATH", None)  # It may hold our torch, which is not the server's.
    # It reports to nobody, and its processes meet on loopback. The user's own settings win.
    defaults = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    defaults["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    path = os.pathsep.join([folder, variables.get("PATH", os.defpath)])
    return defaults | variables | {"PATH": path}


def stop_self() -> None:
    """From any thread, ask this process to save and stop, by a SIGTERM to its main thread."""
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def kill_own_group() -> None:
    """Kill this process and the compilers that it has started. It must lead its own group."""
    os.killpg(0, signal.SIGKILL)


def how_it_ended(status: int) -> str:
    """Put a process's exit status into words that can follow its name."""
    if status < 0:
        return f"was killed by signal {-status} ({signal.strsignal(-status)})"
    return f"ended with status {status}"


def end(status: int) -> NoReturn:
    """End this process with the status, without the slow or unsafe parts of a normal exit."""
    if status:
        # A worker stuck in torch or in a collective would block a normal exit, or abort it.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    gc.freeze()  # Collecting torch's objects at exit would take seconds.
    sys.exit(status)


@contextmanager
def logging_to(handler: logging.Handler, level: int) -> Iterator[None]:
    """Send the trainer's and the cache's records of this level and above to the handler."""
    with ExitStack() as stack:
        for logger in map(logging.getLogger, ("asyncdflash", "asyncdflash_cache")):
            logger.setLevel(level)
            logger.addHandler(handler)
            stack.callback(logger.removeHandler, handler)
        yield


class LineStream:
    """A stand-in for `sys.stderr` that hands each finished line to `take`.

    The descriptor stays the real stream's, so that a dump of the stacks needs no live thread.
    """

    def __init__(self, stream: TextIO, take: Callable[[str], None]) -> None:
        self._stream, self._take, self._unfinished = stream, take, ""

    def write(self, text: str) -> int:
        """Hand on the lines that `text` completes, and keep the rest for the next write."""
        *lines, rest = (self._unfinished + text).replace("\r\n", "\n").split("\n")
        # A progress bar redraws itself after a carriage return. Only its last state is kept.
        self._unfinished = rest[max(0, rest.rfind("\r")) :]
        for line in lines:
            self._take(line)
        return len(text)

    def isatty(self) -> bool:
        """Say that this is no terminal, so that libraries write plain lines."""
        return False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
