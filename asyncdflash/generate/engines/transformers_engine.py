"""This engine runs the target in this process, through transformers.

Each device holds a copy of the model. A lane is a thread that decodes one batch at a time: a GPU
has one, and a CPU may have two that share its copy.
"""

import logging
import threading
from collections.abc import Generator, Iterable
from concurrent.futures import FIRST_COMPLETED, CancelledError, ThreadPoolExecutor, wait
from queue import SimpleQueue
from typing import Any

import torch

from asyncdflash.config import GenerateConfig
from asyncdflash.data.read.images import images_end
from asyncdflash.errors import RunError
from asyncdflash.generate.batched import Capture, complete, plan_batches, rows_that_fit
from asyncdflash.generate.dialogue import Replies, Request, sampling_for
from asyncdflash.generate.kv_cache import with_onednn
from asyncdflash.generate.prompts import Prompter
from asyncdflash.model.target.features import Tap
from asyncdflash.model.target.pretrained import load_model
from asyncdflash.progress import phase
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

    def __init__(self, prompter: Prompter, capture: Capture | None = None, why: str = "") -> None:
        """`why` says why a faster engine is not used. It is logged if there is work to do."""
        self._prompter, self._capture, self._why = prompter, capture, why
        self.config = config = prompter.config
        self.tokens, self.read, self.window = 0, 0, WINDOW
        self._devices = list(dict.fromkeys(config.workers.targets or default_devices()))
        check_devices(self._devices)
        self._cores = torch.get_num_threads()
        # Threads that share a model would also share a RoPE that changes as it runs.
        shareable = self._devices == ["cpu"] and not self._prompter.target.rope_follows_length
        self._lanes = cpu_lanes(self._cores) if shareable else self._devices
        self._models: list[Any] = []
        self._idle: SimpleQueue[Any] = SimpleQueue()  # the model and tap of each free lane
        self._counting = threading.Lock()
        self._ending = threading.Event()

    def write(self, requests: Iterable[Request]) -> Generator[Replies, None, None]:
        """Yield the replies of each batch as it ends."""
        requests = [*requests]
        if all(request.saved for request in requests):
            return
        self._load()
        options = sampling_for(requests[0], self._prompter.sampling)
        lengths = [len(request.prompt or ()) for request in requests]
        tapped = len(self._capture.layers) if self._capture else 0
        lanes, longest = len(self._lanes), max(lengths) + options.max_new_tokens
        if self._devices == ["cpu"]:
            # Each pass reads all the weights, so one full batch is faster than two short ones.
            room = rows_that_fit(self._models[0], tapped, lanes)(longest)
            lanes = lanes if room >= options.batch_size else 1
        fits = [rows_that_fit(model, tapped, lanes) for model in self._models]
        # Planned over all the requests, so that a resumed run meets the same batches.
        ends = [images_end(request.prompt or ()) for request in requests]
        plan = plan_batches(lengths, options, lambda length: min(fit(length) for fit in fits), ends)
        batches = [[requests[i] for i in batch if not requests[i].saved] for batch in plan]
        # A lane's share of the cores can change the rounding, so it too follows the whole plan.
        lanes = min(lanes, len(plan))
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
                        yield {ask.key: self._prompter.answer(ask, ids) for ask, ids in pairs}
                    yield {}
            except BaseException:
                self._ending.set()
                threads.shutdown(cancel_futures=True)
                raise
            finally:
                limit_threads(self._cores)  # for threads that start later

    def close(self) -> None:
        """Drop the models, and give their memory back."""
        if self._models:
            self._models, self._idle = [], SimpleQueue()
            release_memory()

    def _load(self) -> None:
        if self._models:
            return
        if self._why:
            level = logging.INFO if self._devices == ["cpu"] else logging.WARNING
            log.log(level, "transformers writes the answers, %s", self._why)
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
                self._models.append(with_onednn(model))
                tap = Tap(model, self._capture.layers) if self._capture else None
                for _ in range(self._lanes.count(device)):
                    self._idle.put((model, tap))
                loading.advance()

    def _run(self, batch: list[Request], options: GenerateConfig) -> list[list[int]]:
        """Decode one batch on a free lane."""
        prompts, stop = [request.prompt or [] for request in batch], self._prompter.stop
        seeds = [request.seed(self.config.seed) for request in batch]

        def keep(index: int, tokens: list[int], features: torch.Tensor) -> None:
            if self._capture and batch[index].last:
                self._capture.keep(batch[index].key.rpartition(".")[0], tokens, features)

        model, tap = self._idle.get()
        try:
            # Some kernels launch on the thread's current GPU. The CPU has no index: -1 is a no-op.
            with torch.cuda.device(-1 if model.device.index is None else model.device):
                return complete(model, prompts, stop, options, seeds, self._count, tap, keep, True)
        finally:
            self._idle.put((model, tap))

    def _count(self, read: int, written: int) -> None:
        """Count one pass's tokens, or end the lane's batch if `write` has been stopped."""
        if self._ending.is_set():
            raise CancelledError
        with self._counting:
            self.read, self.tokens = self.read + read, self.tokens + written
