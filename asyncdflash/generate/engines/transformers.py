"""This engine runs the target in this process, through transformers.

Each device holds a copy of the model. A lane is a thread that decodes one batch at a time: a GPU
has one, and a CPU may have two that share its copy.
"""

import logging
import threading
from collections.abc import Generator
from concurrent.futures import FIRST_COMPLETED, CancelledError, ThreadPoolExecutor, wait
from queue import SimpleQueue
from typing import Any

import torch

from asyncdflash.base.errors import RunError
from asyncdflash.base.progress import phase
from asyncdflash.config import Config, GenerateConfig
from asyncdflash.decoding.batched import Capture, complete, plan_batches
from asyncdflash.generate.dialogue import Replies, Request
from asyncdflash.generate.invention import sampling_for
from asyncdflash.generate.prompts import Prompter
from asyncdflash.model.target.features import Tap
from asyncdflash.model.target.pretrained import load_model
from asyncdflash.runtime.devices import (
    check_devices,
    cpu_lanes,
    default_devices,
    is_out_of_memory,
    limit_threads,
    release_memory,
)

log = logging.getLogger(__name__)

# Batches are formed within a window, and a resumed run must form the same ones, so it is fixed.
WINDOW = 2048


class TransformersEngine:
    """This `Engine` decodes in batches, and loads the weights only once it has one to decode."""

    def __init__(self, config: Config, capture: Capture | None = None, why: str = "") -> None:
        """`why` says why a faster engine is not used. It is logged if there is work to do."""
        self.config, self._capture, self._why = config, capture, why
        self.tokens, self.window = 0, WINDOW
        self._devices = list(dict.fromkeys(config.workers.targets or default_devices()))
        check_devices(self._devices)
        self._prompter = Prompter(config)
        self._cores = torch.get_num_threads()
        # Threads that share a model would also share a RoPE that changes as it runs.
        shareable = self._devices == ["cpu"] and not self._prompter.target.rope_follows_length
        self._lanes = cpu_lanes(self._cores) if shareable else self._devices
        self._loaded = False
        self._idle: SimpleQueue[Any] = SimpleQueue()  # the model and tap of each free lane
        self._counting = threading.Lock()
        self._ending = threading.Event()

    def check(self, request: Request) -> None:
        """Raise `InputError` if the chat template refuses the request."""
        self._prompter.tokens(request)

    def write(self, requests: list[Request], known: set[str]) -> Generator[Replies, None, None]:
        """Yield the replies of each batch as it ends, and `None` for a prompt that is unfit."""
        if not requests:
            return
        options = sampling_for(requests[0], self._prompter.sampling)
        fitting: list[tuple[Request, list[int]]] = []
        for request in requests:
            if prompt := self._prompter.tokens(request):
                fitting.append((request, prompt))
            elif request.key not in known:
                yield {request.key: None}
        # Planned over all the requests, so that a resumed run meets the same batches.
        plan = plan_batches([len(prompt) for _, prompt in fitting], options)
        batches = [[fitting[i] for i in batch if fitting[i][0].key not in known] for batch in plan]
        if not any(batches):
            return
        self._load()
        # A lane's share of the cores can change the rounding, so it too follows the whole plan.
        lanes = min(len(self._lanes), len(plan))
        share = max(1, self._cores // lanes)
        with ThreadPoolExecutor(lanes, "target", limit_threads, (share,)) as threads:
            # Longest first: the devices end together, and a lack of memory shows early.
            jobs = {threads.submit(self._run, b, options): b for b in reversed(batches) if b}
            try:
                while jobs:
                    done = wait(jobs, timeout=1, return_when=FIRST_COMPLETED).done
                    # Failures last, so that the finished batches are saved first.
                    for job in sorted(done, key=lambda job: job.exception() is not None):
                        pairs = zip(jobs.pop(job), job.result(), strict=True)
                        yield {ask.key: self._prompter.answer(ask, ids) for (ask, _), ids in pairs}
                    yield {}
            except BaseException:
                self._ending.set()
                threads.shutdown(cancel_futures=True)
                raise
            finally:
                limit_threads(self._cores)  # for threads that start later

    def close(self) -> None:
        """Drop the models, and give their memory back."""
        if self._loaded:
            self._idle = SimpleQueue()
            release_memory()

    def _load(self) -> None:
        if self._loaded:
            return
        if self._why:
            log.log(logging.INFO if self._devices == ["cpu"] else logging.WARNING, "%s", self._why)
        self._stop = self._prompter.stop
        # One at a time, since transformers changes global state while it loads.
        with phase("loading the target", len(self._devices), "devices") as loading:
            for device in self._devices:
                try:
                    model = load_model(self.config.target, device)
                except (RuntimeError, MemoryError) as error:
                    if not is_out_of_memory(error):
                        raise
                    raise RunError(
                        f"{self.config.target.model} does not fit on {device}; "
                        "use generate.engine = vllm, or serve it and pass --endpoint URL"
                    ) from None
                self._loaded = True
                tap = Tap(model, self._capture.layers) if self._capture else None
                for _ in range(self._lanes.count(device)):
                    self._idle.put((model, tap))
                loading.advance()

    def _run(
        self, batch: list[tuple[Request, list[int]]], options: GenerateConfig
    ) -> list[list[int]]:
        """Decode one batch on a free lane."""
        prompts = [prompt for _, prompt in batch]
        seeds = [request.seed(self.config.seed) for request, _ in batch]

        def keep(index: int, tokens: list[int], features: torch.Tensor) -> None:
            if self._capture and batch[index][0].last:
                self._capture.keep(batch[index][0].conversation, tokens, features)

        model, tap = self._idle.get()
        try:
            # Some kernels launch on the thread's current GPU. The CPU has no index: -1 is a no-op.
            with torch.cuda.device(-1 if model.device.index is None else model.device):
                return complete(model, prompts, self._stop, options, seeds, self._count, tap, keep)
        finally:
            self._idle.put((model, tap))

    def _count(self, tokens: int) -> None:
        """Count one pass's tokens, or end the lane's batch if `write` has been stopped."""
        if self._ending.is_set():
            raise CancelledError
        with self._counting:
            self.tokens += tokens
