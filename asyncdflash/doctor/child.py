"""The process that takes the steps on one device, so that a crash or a hang there is a finding.

It reads a config from its input. To the file that it is given, it writes a `Trial` or an error's
message, and the warnings on the way.
"""

import logging.handlers
import os
import pickle
import signal
import sys
import threading
from pathlib import Path

from asyncdflash.base import process
from asyncdflash.base.errors import Error, first_line


def _end_with_the_doctor() -> None:
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)  # The compilers that it has started are in its group.


def main(out: Path) -> None:
    process.set_up()
    process.quieten_libraries()
    config = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_end_with_the_doctor, daemon=True).start()
    warned = logging.handlers.BufferingHandler(sys.maxsize)
    warned.setLevel(logging.WARNING)
    logging.getLogger("asyncdflash").addHandler(warned)
    outcome: object
    try:
        from asyncdflash.doctor.trial import take_steps

        outcome = take_steps(config)
    except Exception as error:
        told = str(error) if isinstance(error, Error) else first_line(error)
        outcome = told.partition("\nRun `asyncdflash doctor`")[0]
    out.write_bytes(pickle.dumps((outcome, [record.getMessage() for record in warned.buffer])))
    process.end(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
