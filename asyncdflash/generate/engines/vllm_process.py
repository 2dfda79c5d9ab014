"""Finds vLLM, and starts and stops copies of it, whether they write answers or give features."""

import importlib.util
import json
import os
import re
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

import orjson
import torch

from asyncdflash.config import GenerateConfig, TargetConfig
from asyncdflash.errors import InputError, RunError, printable
from asyncdflash.generate.engines import vllm_worker
from asyncdflash.model.target.sampling import OFF
from asyncdflash.model.target.source import locate
from asyncdflash.model.target.spec import TargetSpec
from asyncdflash.process import environment_for, how_it_ended
from asyncdflash.programs import Program
from asyncdflash.progress import phase
from asyncdflash.runtime.devices import visible_names

Message = dict[str, Any]
Inbox = SimpleQueue[Message]

_INSTALL = "install vLLM in any environment, and set generate.python to its bin/python"
# vLLM would take torchrun's variables for its own, and join our processes.
_TORCHRUN = re.compile(r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|MASTER_\w+|TORCHELASTIC_\w+")
_ERROR = re.compile(r"\b\w*(?:Error|Exception): .*")
_LOG_BYTES = 2**16


def python_with_vllm(named: str | None) -> str | None:
    """Return the interpreter that `generate.python` names, or else ours if it has vLLM."""
    if not named:
        return sys.executable if importlib.util.find_spec("vllm") else None
    if not (found := shutil.which(named)):
        raise InputError(f"generate.python: {named} is not a program; {_INSTALL}")
    return os.path.abspath(found)  # Not resolved: a link's own place says which environment it is.


def why_no_vllm(target: TargetConfig, installed: bool) -> str | None:
    """Say why vLLM cannot run this target, with the cure, if it cannot."""
    if locate(target).adapter:
        return "the vLLM engine takes no adapter, so give it the model from `asyncdflash merge`"
    return None if installed else f"vLLM is a package that {sys.executable} lacks; {_INSTALL}"


def environment(python: str, cards: list[str]) -> dict[str, str]:
    """Return the variables for a vLLM on these cards, or on the CPU if there are none."""
    given = environment_for(python)
    variables = {key: value for key, value in given.items() if not _TORCHRUN.fullmatch(key)}
    # On a CPU, one process that uses every core starts sooner, and keeps none idle.
    alone = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    return ({} if cards else alone) | variables | {"CUDA_VISIBLE_DEVICES": ",".join(cards)}


def model_options(target: TargetConfig, dtype: torch.dtype, length: int) -> dict[str, Any]:
    """Return the arguments of vLLM's `LLM` that name the target, for sequences of this length."""
    source = locate(target).base
    return {
        "model": source.name,
        "revision": source.revision,
        "dtype": str(dtype).removeprefix("torch."),
        "trust_remote_code": target.trust_remote_code,
        "max_model_len": length,
        "generation_config": "vllm",  # Each request has all its settings.
    }


def split_over(cards: int, spec: TargetSpec) -> dict[str, Any]:
    """Return the arguments that divide a copy among so many GPUs.

    Experts stay whole, since a part of one may be narrower than a block of its quantisation.
    """
    whole = cards > 1 and spec.experts > 0 and not spec.experts % cards
    return {"tensor_parallel_size": cards, "enable_expert_parallel": whole}


def sampling_params(options: GenerateConfig, stop: list[int], seed: int) -> dict[str, Any]:
    """Return the arguments of vLLM's `SamplingParams`."""
    given = options.model_dump(include={"temperature", *OFF}, exclude_none=True)
    return given | {"max_tokens": options.max_new_tokens, "stop_token_ids": stop, "seed": seed}


class Copy:
    """This is our end of one copy of vLLM."""

    def __init__(
        self, python: str, options: Message, cards: list[str], ready: Inbox, scratch: str
    ) -> None:
        """With a `scratch` folder it gives features there, and the folder ends with it."""
        self.waiting = {"ready": ready}  # where each open request's result goes
        self._python, self._log = python, tempfile.TemporaryFile()  # noqa: SIM115
        self._unsent: SimpleQueue[bytes] = SimpleQueue()
        self._keeps_log, variables = not scratch, environment(python, cards)
        if scratch:
            folder = {"shared_storage_path": scratch}
            connector = {"kv_connector": "ExampleHiddenStatesConnector", "kv_role": "kv_producer"}
            connector_config = connector | {"kv_connector_extra_config": folder}
            options = options | {"kv_transfer_config": connector_config}
            # With the engine in a process apart, a step would wait until there was a result.
            variables |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_RPC_BASE_PATH": scratch}
        words = [python, vllm_worker.__file__, json.dumps(options)]  # orjson refuses Latin-1 paths.
        self._program = Program(words, variables, self._log, scratch, piped=True)
        for job in self._speak, self._listen:
            threading.Thread(target=job, name="vLLM", daemon=True).start()

    def send(self, requests: list[Message], inbox: Inbox) -> None:
        """Give it more requests, which it takes up together. Any thread may call this."""
        self.waiting.update({request["key"]: inbox for request in requests})
        self._unsent.put(orjson.dumps(requests, option=orjson.OPT_APPEND_NEWLINE))

    def lines(self) -> list[str]:
        """Return the last lines of its log."""
        start = max(0, os.fstat(self._log.fileno()).st_size - _LOG_BYTES)
        text = os.pread(self._log.fileno(), _LOG_BYTES, start).decode(errors="replace")
        return [printable(line.strip()) for line in text.splitlines() if line.strip()]

    def trouble(self) -> str | None:
        """If it has ended, say how, with the errors in its log."""
        if (status := self._program.process.poll()) is None:
            return None
        lines = self.lines()
        errors = [*dict.fromkeys(found[0] for found in map(_ERROR.search, lines) if found)]
        said = "".join(f"\n  {line[:600]}" for line in errors[-4:] or lines[-4:])
        if self._keeps_log:
            with tempfile.NamedTemporaryFile(prefix="vllm-", suffix=".log", delete=False) as kept:
                kept.write(os.pread(self._log.fileno(), os.fstat(self._log.fileno()).st_size, 0))
            said += f"\nIts log is {kept.name}"
        return f"vLLM, in {self._python}, {how_it_ended(status)}:{said}"

    def close(self) -> None:
        """End it, and wait until its devices are free."""
        self._program.close()
        self._unsent.put(b"")
        self._log.close()

    def _speak(self) -> None:
        """A copy that hangs stops reading, and only this thread then waits for it."""
        assert self._program.process.stdin
        with suppress(BrokenPipeError), self._program.process.stdin as requests:
            while line := self._unsent.get():
                requests.write(line)
                requests.flush()

    def _listen(self) -> None:
        assert self._program.process.stdout
        with self._program.process.stdout as results:
            for line in results:
                with suppress(ValueError):  # Python's start-up may print, and a kill may tear.
                    result = orjson.loads(line)
                    self.waiting.pop(result["key"]).put(result)


class Copies(list[Copy]):
    """These are the copies of vLLM that do one job. `key` is the setting that chose vLLM for it."""

    def __init__(self, python: str, key: str) -> None:
        self._python, self._key = python, key

    def start(
        self, options: Message, groups: Sequence[Sequence[int]], scratch: Callable[[], str] = str
    ) -> None:
        """Start a copy on each group of GPUs, or on the CPU for an empty one, and wait for all."""
        names, ready = visible_names() if any(groups) else [], Inbox()
        with phase("starting vLLM", len(groups), "copies") as starting:
            for group in groups:
                cards = [names[index] for index in group]
                self.append(Copy(self._python, options, cards, ready, scratch()))
            while starting.done < len(groups):
                said = ["", *self[0].lines()][-1].rpartition("] ")[2][:70]  # without its prefix
                starting.advance(len(self.arrived(ready)), said)

    @property
    def emptiest(self) -> Copy:
        """The copy with the fewest open requests."""
        return min(self, key=lambda copy: len(copy.waiting))

    def arrived(self, inbox: Inbox) -> list[Message]:
        """Return the results that have come, after waiting up to a second for the first.

        It raises if a copy has ended, but only once all that it had finished has been taken.
        """
        for copy in self if inbox.empty() else ():
            if trouble := copy.trouble():
                raise RunError(
                    f"{trouble}\nMend that and run the same command, or pass "
                    f"--set {self._key}=transformers"
                )
        results = []
        with suppress(Empty):
            results.append(inbox.get(timeout=1))
            while True:
                results.append(inbox.get_nowait())
        return results

    def close(self) -> None:
        """End every copy, and wait until their devices are free."""
        with ThreadPoolExecutor(len(self) or 1) as threads:
            [*threads.map(lambda copy: copy.close(), self)]
