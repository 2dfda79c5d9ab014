"""This script runs vLLM's offline engine. Its Python needs vLLM, and nothing of ours.

Its argument is the engine's options, as JSON. Each line of its input is a request, and each line of
its output is `{"ready": true}` or one request's result. When its input closes, however the parent
has ended, its whole process group ends.
"""

import json
import os
import queue
import select
import signal
import sys
import threading
import time
from typing import Any

SECONDS_TO_END = 3


def guard() -> None:
    """Fork a process that ends the group. A thread could be held up by one that has the GIL."""
    if os.fork():
        return
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.close(1)
    watch = select.poll()
    watch.register(0, select.POLLHUP)
    watch.poll()
    os.killpg(0, signal.SIGTERM)  # First, so that vLLM can remove its shared memory.
    time.sleep(SECONDS_TO_END)
    os.killpg(0, signal.SIGKILL)


def main(options: dict[str, Any]) -> None:
    """Load the target, and answer requests until the process is ended."""
    guard()
    # vLLM prints to standard output, and the processes that it starts close standard input.
    requests, results = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    waiting: queue.SimpleQueue[str] = queue.SimpleQueue()

    def listen() -> None:
        for line in requests:
            waiting.put(line)

    def send(**result: Any) -> None:
        results.write(json.dumps(result) + "\n")

    threading.Thread(target=listen, daemon=True).start()
    from vllm import LLM, SamplingParams
    from vllm.sampling_params import RequestOutputKind

    model = LLM(**options)
    engine = model.llm_engine
    send(ready=True)
    while True:
        while not (waiting.empty() and engine.has_unfinished_requests()):
            request = json.loads(waiting.get())
            sampling = SamplingParams(
                **request["sampling"], detokenize=False, output_kind=RequestOutputKind.FINAL_ONLY
            )
            prompt = {"prompt_token_ids": request["prompt"]}
            if urls := request.get("images"):  # Each holds its data.
                from vllm.multimodal.utils import fetch_image

                prompt["multi_modal_data"] = {"image": [*map(fetch_image, urls)]}
            engine.add_request(request["key"], prompt, sampling)
        for output in engine.step():
            if output.finished:
                (answer,) = output.outputs
                send(key=output.request_id, ids=list(answer.token_ids), end=answer.finish_reason)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
