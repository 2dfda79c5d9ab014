"""The process of one call: it reads the request, and sends back log lines and then the outcome."""

import logging
import os
import pickle
import signal
import sys
import threading
from contextlib import suppress
from dataclasses import fields
from typing import Any

from asyncdflash.api.results import EvalResult, TrainResult, WarmupResult
from asyncdflash.base import process
from asyncdflash.base.errors import Error
from asyncdflash.launch.messages import portable


class _Caller(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self._pipe = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)  # so that a library's print cannot corrupt a message

    def emit(self, record: logging.LogRecord) -> None:
        self.send((record.name, record.levelno, record.getMessage()))

    def send(self, message: object) -> None:
        assert self.lock
        with self.lock, suppress(BrokenPipeError):  # a run whose caller died still saves
            self._pipe.write(pickle.dumps(message))
            self._pipe.flush()


def _work(name: str, arguments: tuple[Any, ...]) -> object:
    if name == "train":
        from asyncdflash.launch.train import train

        trained = train(*arguments)
        assert trained
        return TrainResult(
            drafter=trained.drafter,
            steps=trained.summary.steps,
            acceptance_length=trained.summary.acceptance_length,
            serve=trained.serve,
            acceptance_error=trained.summary.acceptance_error,
            findings=tuple(trained.summary.findings),
        )
    if name == "warmup":
        from asyncdflash.warmup import warmup

        return _part(warmup(*arguments), WarmupResult)
    from asyncdflash.evaluate import evaluate

    return _part(evaluate(*arguments), EvalResult)


def _part(whole: object, public: Any) -> object:
    return public(**{field.name: getattr(whole, field.name) for field in fields(public)})


def _stop_with_the_caller() -> None:
    os.read(0, 1)
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def main() -> None:
    process.set_up()
    process.quieten_libraries()
    caller = _Caller()
    for name in ("asyncdflash", "asyncdflash_cache"):
        logging.getLogger(name).setLevel(logging.INFO)
        logging.getLogger(name).addHandler(caller)
    try:
        request = pickle.load(sys.stdin.buffer)
        threading.Thread(target=_stop_with_the_caller, daemon=True).start()
        outcome = _work(*request)
    except (Exception, SystemExit) as error:
        outcome = portable(error, "make the same call to go on")
    caller.send(outcome)
    process.end(outcome.status if isinstance(outcome, Error) else 0)


if __name__ == "__main__":
    main()
