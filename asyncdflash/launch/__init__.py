"""Training in several processes on one machine, which to the user remain one command.

Each launched process starts here, before it has imported torch. All that it would show goes into
its log, which its parent relays.
"""

import logging
import shutil
import sys
from pathlib import Path
from typing import Any, TextIO, cast

from asyncdflash.config import Config
from asyncdflash.process import LineStream, kill_own_group

log = logging.getLogger(__name__)


def work(job: str, config: Config, out: Path, *arguments: Any) -> Any:
    """Do a job, which is to `prepare` a run or to `train` in it."""
    sys.stderr = cast(TextIO, LineStream(sys.stderr, _print))
    from asyncdflash.train import prepare, train  # Only now, since importing torch may warn.

    function: Any = train if job == "train" else prepare
    return function(config, out, *arguments)


def vanish(folder: str) -> None:
    """Remove the launch's folder, which a dead parent cannot, and kill this process."""
    shutil.rmtree(folder, ignore_errors=True)
    kill_own_group()


def _print(line: str) -> None:
    log.warning("%s", line, extra={"printed": True})
