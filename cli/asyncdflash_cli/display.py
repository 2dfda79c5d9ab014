"""Log records on standard error: bars on a terminal, plain lines in a pipe."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager


class _Lines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        label = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        return label + record.getMessage()


@contextmanager
def showing_logs() -> Iterator[None]:
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    handler: logging.Handler
    # Under torchrun, one process speaks for its machine.
    quiet = os.environ.get("LOCAL_RANK", "0") != "0"
    if sys.stderr.isatty() and not quiet:
        from asyncdflash_cli.bars import Bars

        handler = Bars()
    else:
        handler = logging.StreamHandler(sys.stderr)
        handler.setLevel(logging.WARNING if quiet else logging.INFO)
    handler.setFormatter(_Lines())
    loggers = [logging.getLogger(name) for name in ("asyncdflash", "asyncdflash_cache")]
    for logger in loggers:
        logger.setLevel(logging.DEBUG)
        logger.addHandler(handler)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeHandler(handler)
