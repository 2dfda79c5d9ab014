"""The real command with faults injected: `python -m tests.faults STAGE:CALL:ACTION... -- ARGS`."""

import ctypes
import itertools
import os
import pkgutil
import signal
import sys
import threading
import time

STAGES = {
    "load": "asyncdflash.training.models:load_model",
    "build": "torch._inductor.cpp_builder:CppBuilder.build",
    "warmup": "asyncdflash.training.assembly:Assembly._warm_drafter",
    "read": "asyncdflash.data.steps:Steps.samples",
    "target": "asyncdflash.training.assembly:Assembly._extract",
    "drafter": "asyncdflash.training.optimiser:Shard.learn",
    "sum": "asyncdflash.training.optimiser:Shard.reduce",
    "update": "asyncdflash.training.optimiser:Shard.update",
    "copy": "asyncdflash.training.optimiser:Shard.refresh",
    "log": "asyncdflash.outputs.metrics:Metrics.flush",
    "holdout": "asyncdflash.training.replica:Replica.guess",
    "snapshot": "asyncdflash.training.optimiser:Shard.snapshot",
    "checkpoint": "asyncdflash.outputs.checkpoint:write_stored",  # between its two files
    "prune": "asyncdflash.outputs.checkpoint:Checkpoints.prune",
    "export": "asyncdflash.model.drafter.folder:write_json",
}


def inject(stage, call, action, patch=setattr):
    """Run `action(*arguments)` just before the `call`-th call of a stage."""
    module, _, path = STAGES[stage].partition(":")
    holder, _, name = path.rpartition(".")
    owner = pkgutil.resolve_name(f"{module}:{holder}")
    original, calls = getattr(owner, name), itertools.count(1)

    def faulty(*arguments, **options):
        if next(calls) == call:
            action(*arguments)
        return original(*arguments, **options)

    patch(owner, name, faulty)


def fail(*_):
    raise ValueError("injected fault")


def _send(*numbers):
    for number in numbers:
        os.kill(os.getpid(), number)
        time.sleep(0.3)


ACTIONS = {
    "raise": fail,
    "hang": lambda: threading.Event().wait(),
    "hang-with-gil": lambda: ctypes.PyDLL(None).sleep(600),
    "kill": lambda: _send(signal.SIGKILL),
    "freeze": lambda: _send(signal.SIGSTOP),
    "sigint": lambda: _send(signal.SIGINT),
    "sigterm": lambda: _send(signal.SIGTERM),
    "sighup": lambda: _send(signal.SIGHUP, signal.SIGHUP),
    "sigint-twice": lambda: (_send(signal.SIGINT, signal.SIGINT), threading.Event().wait()),
}


def _announced(action):
    def act(*_):
        print(f"fault at {time.time()}", flush=True)
        action()

    return act


if __name__ == "__main__":
    from asyncdflash_cli.main import main

    split = sys.argv.index("--")
    for fault in sys.argv[1:split]:
        stage, call, action = fault.split(":")
        inject(stage, int(call), _announced(ACTIONS[action]))
    del sys.argv[1 : split + 1]
    main()
