"""The target in this process: a copy of the model and a thread on each device."""

import threading
from collections.abc import Generator
from concurrent.futures import FIRST_COMPLETED, CancelledError, ThreadPoolExecutor, wait
from queue import SimpleQueue
from typing import Any

import torch

from asyncdflash.config import Config, GenerateConfig
from asyncdflash.data.conversation import Message
from asyncdflash.decoding.batched import complete, plan_batches
from asyncdflash.decoding.invention import inventing
from asyncdflash.decoding.prompts import Prompter
from asyncdflash.decoding.script import Replies, Request
from asyncdflash.errors import RunError
from asyncdflash.model.pretrained import load_model, stop_tokens
from asyncdflash.progress import phase
from asyncdflash.runtime.devices import check_devices, default_devices, release_memory


class LocalWriter:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.tokens = 0
        self._devices = list(dict.fromkeys(config.workers.targets or default_devices()))
        check_devices(self._devices)
        self._prompter = Prompter(config)
        self._stop: list[int] = []  # known once the model is loaded
        self._idle: SimpleQueue[Any] = SimpleQueue()
        self._counting = threading.Lock()
        self._ending = threading.Event()

    def check(self, request: Request) -> None:
        self._prompter.tokens(request)

    def write(self, requests: list[Request], known: Replies) -> Generator[Replies, None, None]:
        options = self.config.generate if requests[0].messages else inventing(self.config.generate)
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
        with ThreadPoolExecutor(len(self._devices), "target") as threads:
            # Longest first: the devices end together, and a lack of memory shows early.
            jobs = {threads.submit(self._run, b, options): b for b in reversed(batches) if b}
            try:
                while jobs:
                    done = wait(jobs, timeout=1, return_when=FIRST_COMPLETED).done
                    # Failures last, so that the finished batches are saved first.
                    for job in sorted(done, key=lambda job: job.exception() is not None):
                        pairs = zip(jobs.pop(job), job.result(), strict=True)
                        yield {ask.key: self._message(ask, answer) for (ask, _), answer in pairs}
                    yield {}
            except BaseException:
                self._ending.set()
                threads.shutdown(cancel_futures=True)
                raise

    def close(self) -> None:
        if self._stop:
            self._idle = SimpleQueue()
            release_memory()

    def _load(self) -> None:
        if self._stop:
            return
        # One at a time, since transformers changes global state while it loads.
        with phase("Loading the target", len(self._devices), "devices") as loading:
            for device in self._devices:
                try:
                    model = load_model(self.config.target, device)
                except torch.OutOfMemoryError:
                    raise RunError(
                        f"{self.config.target.model} does not fit on {device}; "
                        "serve it, and pass --endpoint URL"
                    ) from None
                self._stop = stop_tokens(model, self._prompter.tokenizer)
                self._idle.put(model)
                loading.advance()

    def _run(
        self, batch: list[tuple[Request, list[int]]], options: GenerateConfig
    ) -> list[list[int]]:
        prompts = [prompt for _, prompt in batch]
        seeds = [request.seed(self.config.seed) for request, _ in batch]
        model = self._idle.get()
        try:
            # Some kernels launch on the thread's current GPU. The CPU has no index: -1 is a no-op.
            with torch.cuda.device(-1 if model.device.index is None else model.device):
                return complete(model, prompts, self._stop, options, seeds, self._count)
        finally:
            self._idle.put(model)

    def _count(self, tokens: int) -> None:
        if self._ending.is_set():
            raise CancelledError
        with self._counting:
            self.tokens += tokens

    def _message(self, request: Request, answer: list[int]) -> Message:
        cut = answer[-1] not in self._stop
        # Special tokens stay: they mark reasoning and tool calls, which the drafter must learn.
        text = self._prompter.tokenizer.decode(
            answer if cut else answer[:-1], clean_up_tokenization_spaces=False
        )
        if cut:
            text = text.rstrip("\N{REPLACEMENT CHARACTER}")  # half a character
        fields = self._prompter.markers.split(text, cut) if request.messages else {"content": text}
        return {"role": "assistant", **fields, **({"finish_reason": "length"} if cut else {})}
