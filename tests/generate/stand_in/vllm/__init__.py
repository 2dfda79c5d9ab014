"""This stands in for vLLM where a test is about our processes. tests/servers runs the real one.

It answers "abc", and notes each request in the file that STAND_IN names, after the process ids.
"""

import os
import subprocess
import sys
import time
from types import SimpleNamespace

SamplingParams = dict


def note(text):
    with open(os.environ["STAND_IN"], "a") as file:
        file.write(f"{text}\n")


class LLM:
    def __init__(self, **options):
        assert "RANK" not in os.environ and os.environ["VLLM_NO_USAGE_STATS"] == "1"
        stubborn = "import signal, time; signal.signal(15, signal.SIG_IGN); time.sleep(600)"
        core = subprocess.Popen([sys.executable, "-c", stubborn])
        note(f"pid {os.getpid()}\npid {core.pid}")
        print("INFO [loader] Loading")
        self.llm_engine, self.waiting, self.done, self.requests = self, [], 0, {}
        self.features = None
        if "kv_transfer_config" in options:
            from vllm.features import Features

            self.features = Features(options)
        if "STAND_IN_FAILS" in os.environ:
            raise ValueError("no room for the keys and values")

    def add_request(self, key, prompt, sampling):
        assert key != os.environ.get("STAND_IN_FAILS_AT")
        self.waiting.append(key)
        self.requests[key] = prompt["prompt_token_ids"], sampling

    def has_unfinished_requests(self):
        return bool(self.waiting)

    def step(self):
        if not self.waiting:
            return []
        if self.done == int(os.environ.get("STAND_IN_HANGS_AFTER", -1)):
            time.sleep(600)
        self.done += 1
        note(key := self.waiting.pop(0))
        answer = SimpleNamespace(token_ids=[68, 69, 70, 2], finish_reason="stop")
        answer.logprobs, output = None, SimpleNamespace(kv_transfer_params=None)
        output.finished, output.request_id, output.outputs = True, key, [answer]
        if self.features:
            self.features.add_to(output, *self.requests.pop(key))
        return [output]
