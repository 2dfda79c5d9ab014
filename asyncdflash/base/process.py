"""A process that is ours alone: how one is started, set up and ended."""

import faulthandler
import gc
import os
import signal
import subprocess
import sys
from typing import Any, NoReturn


def import_path() -> dict[str, str]:
    """The environment variable that gives another Python this one's import path."""
    return {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}


def start_module(
    module: str, *arguments: str, variables: dict[str, str] | None = None, **options: Any
) -> subprocess.Popen[bytes]:
    """Run a module with this process's import path. Its input closes when this process dies."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, *arguments],
        stdin=subprocess.PIPE,
        env=os.environ | import_path() | (variables or {}),
        start_new_session=True,  # Ctrl-C is for the parent, which then ends its child
        **options,
    )


def set_up() -> None:
    """Call it before torch is imported."""
    faulthandler.enable()
    # torch and transformers make millions of objects that never die. Looking for cycles among
    # them every 700 allocations, and again at exit, costs seconds.
    gc.set_threshold(200_000)
    # Changing shapes fragment CUDA's allocator otherwise. torch may read this as it is imported.
    if "PYTORCH_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    # Unwind on SIGTERM as on Ctrl-C, so that locks and partial files are cleaned up.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))


def quieten_libraries() -> None:
    """Their bars and advice would bury ours. A user's own settings win."""
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")


def end(status: int) -> NoReturn:
    if status:
        # A worker stuck in torch or in a collective would block a normal exit, or abort it.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    gc.freeze()
    sys.exit(status)
