"""This engine has vLLM write the answers, in copies that it starts and stops."""

import json
import logging
import os
import re
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Generator, Iterable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

import orjson
import psutil
import torch

from asyncdflash.config.schema import WorkersConfig
from asyncdflash.data.read.images import as_url_part, keys_in
from asyncdflash.errors import InputError, RunError, printable
from asyncdflash.generate.batched import free_memory
from asyncdflash.generate.dialogue import Failure, Replies, Request, sampling_for
from asyncdflash.generate.engines import vllm_worker
from asyncdflash.generate.prompts import Prompter
from asyncdflash.model.target.features import devices_of
from asyncdflash.model.target.pretrained import dtype_for, weight_files
from asyncdflash.model.target.sampling import OFF
from asyncdflash.model.target.served import splits_evenly
from asyncdflash.model.target.source import locate
from asyncdflash.process import environment_for, how_it_ended
from asyncdflash.progress import phase
from asyncdflash.runtime.devices import check_devices, default_devices, visible_names

log = logging.getLogger(__name__)

# vLLM would take torchrun's variables for its own, and join our processes.
_TORCHRUN = re.compile(r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|MASTER_\w+|TORCHELASTIC_\w+")
_ERROR = re.compile(r"\b\w*(?:Error|Exception): .*")
_LOG_BYTES = 2**16

AHEAD = 1280  # requests that a copy holds: more than the 1,024 that vLLM decodes at once
_WINDOW = 8192  # for each card, so that the end of a window, when few answers are left, is brief
_WEIGHTS_SHARE = 0.7  # of a card. vLLM takes about 0.9, and needs the rest for keys and values.
_CPU_REQUESTS = 256  # which vLLM decodes at once there


def environment(python: str, cards: list[str]) -> dict[str, str]:
    """Return the variables for a vLLM on these cards, or on the CPU if there are none."""
    given = environment_for(python)
    variables = {key: value for key, value in given.items() if not _TORCHRUN.fullmatch(key)}
    # On a CPU, one process that uses every core starts sooner, and keeps none idle.
    alone = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    return ({} if cards else alone) | variables | {"CUDA_VISIBLE_DEVICES": ",".join(cards)}


class VllmProcess:
    """This is the parent's end of one copy of vLLM. Its messages arrive in `inbox`, with itself."""

    def __init__(
        self, python: str, options: dict[str, Any], cards: list[str], inbox: SimpleQueue[Any]
    ) -> None:
        self.pending = 0  # requests that it has not answered
        self._python, self._log = python, tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [python, vllm_worker.__file__, json.dumps(options)],  # orjson refuses a Latin-1 path.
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
        deadline = time.monotonic() + vllm_worker.SECONDS_TO_END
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


def cards_of(workers: WorkersConfig) -> list[int]:
    """Return the GPUs that the workers name, or all. There are none if the target is on the CPU."""
    targets = workers.targets or default_devices()
    check_devices(named := [*targets, *(workers.drafters or [])])
    if {*targets} == {"cpu"}:
        return []
    names = {name for place in named for name in devices_of(place)} - {"cpu"}
    return sorted(int(name.removeprefix("cuda:")) for name in names)


def cards_per_copy(weights: int, memory: int, heads: int, kv_heads: int, cards: int) -> int:
    """Return the fewest cards that hold these bytes of weights. They share the heads evenly."""
    sizes = [size for size in range(1, cards + 1) if splits_evenly(heads, kv_heads, size)]
    return next((size for size in sizes if weights <= _WEIGHTS_SHARE * memory * size), sizes[-1])


class VllmEngine:
    """This `Engine` gives vLLM our own prompts as token ids, and starts it only when it has one."""

    def __init__(self, prompter: Prompter, python: str) -> None:
        self.config, self._prompter, self._python = prompter.config, prompter, python
        self._cards = cards_of(self.config.workers)
        self.tokens, self.read, self.window = 0, 0, _WINDOW * max(1, len(self._cards))
        self._copies: list[VllmProcess] = []
        self._inbox: SimpleQueue[tuple[VllmProcess, dict[str, Any]]] = SimpleQueue()

    def write(self, requests: Iterable[Request]) -> Generator[Replies, None, None]:
        """Yield replies as they end."""
        waiting = (request for request in requests if not request.saved)
        sent: dict[str, Request] = {}
        while True:
            while not (self._copies and self._emptiest.pending >= AHEAD):
                if not (request := next(waiting, None)):
                    break
                self._start()
                self._emptiest.send(self._order(request))
                sent[request.key] = request
            if not sent:
                return
            replies: Replies = {}
            for copy, result in self._arrived():
                copy.pending -= 1
                replies[result["key"]] = self._reply(sent.pop(result["key"]), result)
            yield replies
            if self._inbox.empty():  # What a dead copy had finished is saved first.
                for copy in self._copies:
                    copy.require_alive()

    def close(self) -> None:
        """End every copy, and wait until their devices are free."""
        copies, self._copies = self._copies, []
        for copy in copies:
            copy.stop()
        for copy in copies:
            copy.wait()

    def options(self) -> dict[str, Any]:
        """Return the arguments of vLLM's `LLM`."""
        target, spec = self.config.target, self._prompter.target
        dtype = dtype_for(target, torch.device("cuda" if self._cards else "cpu"))
        length = self._prompter.longest + self.config.generate.max_new_tokens
        source, files = locate(target).base, weight_files(target)
        options: dict[str, Any] = {
            "model": source.name,
            "revision": source.revision,
            "dtype": str(dtype).removeprefix("torch."),
            "trust_remote_code": target.trust_remote_code,
            "max_model_len": length,
            "generation_config": "vllm",  # Each request has all its settings.
        }
        if self._cards:
            memory = min(torch.cuda.get_device_properties(i).total_memory for i in self._cards)
            weights = sum(map(os.path.getsize, files))
            size = cards_per_copy(weights, memory, spec.heads, spec.kv_heads, len(self._cards))
            return options | {"tensor_parallel_size": size}
        # On a CPU, vLLM would take nine tenths of the memory, and compile for minutes. It pads
        # each request to a whole block of 128 tokens.
        each = 2 * spec.layers * spec.kv_heads * spec.head_dim * dtype.itemsize * (length + 128)
        memory = min(_CPU_REQUESTS * each, max(2 * each, free_memory(torch.device("cpu")) // 4))
        return options | {"kv_cache_memory_bytes": memory, "enforce_eager": True}

    @property
    def _emptiest(self) -> VllmProcess:
        return min(self._copies, key=lambda copy: copy.pending)

    def _start(self) -> None:
        if self._copies:
            return
        options = self.options()
        size, names = options.get("tensor_parallel_size", 1), visible_names() if self._cards else []
        cards = [names[index] for index in self._cards]
        groups = [cards[i : i + size] for i in range(0, len(cards) - size + 1, size)] or [[]]
        where = ", ".join("+".join(group) for group in groups)
        log.info("vLLM writes the answers, on %s", f"GPU {where}" if cards else "the CPU")
        with phase("starting vLLM", len(groups), "copies") as starting:
            try:
                for group in groups:
                    self._copies.append(VllmProcess(self._python, options, group, self._inbox))
            except OSError as error:
                raise InputError(
                    f"generate.python: cannot run {self._python} ({error.strerror}); name the "
                    "Python of the environment that has vLLM"
                ) from None
            while starting.done < len(groups):
                starting.advance(len(self._arrived()), self._copies[0].last_words())
                for copy in self._copies:
                    copy.require_alive()

    def _arrived(self) -> list[tuple[VllmProcess, dict[str, Any]]]:
        """Return the messages that have come, after waiting up to a second for the first."""
        messages = []
        with suppress(Empty):
            messages.append(self._inbox.get(timeout=1))
            while True:
                messages.append(self._inbox.get_nowait())
        return messages

    def _order(self, request: Request) -> dict[str, Any]:
        options = sampling_for(request, self._prompter.sampling)
        sampling = options.model_dump(include={"temperature", *OFF}) | {
            "max_tokens": options.max_new_tokens,
            "stop_token_ids": self._prompter.stop,
            "seed": request.seed(self.config.seed),
        }
        order = {"key": request.key, "prompt": request.prompt, "sampling": sampling}
        if keys := keys_in(request.prompt or []):
            asked = request.messages, request.tools, request.options
            order["prompt"] = self._prompter.template.prompt(*asked, expanded=False)
            order["images"] = [as_url_part(key)["image_url"]["url"] for key in keys]
        return order

    def _reply(self, request: Request, result: dict[str, Any]) -> dict[str, Any] | Failure:
        if result["end"] not in ("stop", "length"):
            return Failure(f"vLLM ended the answer with finish_reason {result['end']}")
        self.tokens += len(result["ids"])
        return self._prompter.answer(request, result["ids"])
