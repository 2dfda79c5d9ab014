"""This script runs vLLM's offline engine. Its Python needs vLLM, and nothing of ours.

Its argument is the engine's options, as JSON. Each line of its input is a list of requests, and
each line of its output is one request's result, or at first `{"key": "ready"}`. Where the options
have vLLM extract hidden states, a result also names their file, which the reader deletes.
"""

import fcntl
import json
import os
import queue
import signal
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any


def main(options: dict[str, Any]) -> None:
    """Load the target, and answer requests until the process is ended."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # vLLM then ends its own processes.
    # vLLM prints to standard output, and the processes that it starts close standard input.
    requests, results = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    waiting: queue.SimpleQueue[str] = queue.SimpleQueue()

    def listen() -> None:
        for line in requests:
            waiting.put(line)

    def send(result: dict[str, Any]) -> None:
        if path := result.get("file"):
            with open(f"{path}.lock") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH)  # vLLM holds it until the file is whole.
            os.remove(lock.name)
        results.write(json.dumps(result) + "\n")

    threading.Thread(target=listen, daemon=True).start()
    from vllm import LLM

    model = LLM(**options)
    if not os.environ["CUDA_VISIBLE_DEVICES"] and (torch := sys.modules.get("torch")):
        _without_cuda(torch)
    engine, sender = model.llm_engine, ThreadPoolExecutor(1)
    send({"key": "ready"})
    # vLLM writes a request's file in a later step than its last, so the engine must go on stepping.
    unwritten: set[Future[None]] = set()
    while True:
        while not (waiting.empty() and (engine.has_unfinished_requests() or unwritten)):
            for request in json.loads(waiting.get()):
                _add(engine, request)
        for result in (_result(output) for output in engine.step() if output.finished):
            if "file" in result:
                unwritten.add(sender.submit(send, result))
            else:
                send(result)
        done, unwritten = wait(unwritten, 0 if engine.has_unfinished_requests() else 0.002)
        for sent in done:
            sent.result()


def _add(engine: Any, request: dict[str, Any]) -> None:
    from vllm import SamplingParams
    from vllm.sampling_params import RequestOutputKind

    sampling = SamplingParams(
        **request["sampling"], detokenize=False, output_kind=RequestOutputKind.FINAL_ONLY
    )
    prompt = {"prompt_token_ids": request["prompt"]}
    if urls := request.get("images"):  # Each holds its data.
        from vllm.multimodal.utils import fetch_image

        prompt["multi_modal_data"] = {"image": [*map(fetch_image, urls)]}
    engine.add_request(request["key"], prompt, sampling)


def _result(output: Any) -> dict[str, Any]:
    (answer,) = output.outputs
    result = {"key": output.request_id, "ids": list(answer.token_ids), "end": answer.finish_reason}
    if answer.logprobs:
        result["likeliest"] = [(token, one.logprob) for token, one in answer.logprobs[0].items()]
    if output.kv_transfer_params:
        result["file"] = output.kv_transfer_params["hidden_states_path"]
    return result


def _without_cuda(torch: Any) -> None:
    """Supply the two things that vLLM's connector asks of CUDA, and its CPU build lacks."""

    def empty_like(*given: Any, usual: Any = torch.empty_like, **options: Any) -> Any:
        return usual(*given, **options | {"pin_memory": False})

    torch.empty_like = empty_like
    torch.cuda.Event.query = lambda _: True


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
