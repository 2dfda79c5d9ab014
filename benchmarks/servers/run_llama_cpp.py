"""Convert and decode in llama.cpp's server, in this process, set up by the model card's command."""

import json
import os
import shlex
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from urllib import request

import xllamacpp


def read_flags(command: list[str], source: Path) -> dict[str, str]:
    """The binding has no command line, so the flags are looked up in llama.cpp's parser."""
    flags = dict(zip(command[1::2], command[2::2], strict=True))
    parser = (source / "common" / "arg.cpp").read_text()
    if unknown := [flag for flag in flags if f'"{flag}"' not in parser]:
        sys.exit(f"llama-server has no {unknown}")
    if f'"{flags["--spec-type"]}"' not in (source / "common" / "speculative.cpp").read_text():
        sys.exit(f"llama-server has no --spec-type {flags['--spec-type']}")
    return flags


def start(flags: dict[str, str]) -> xllamacpp.Server:
    params = xllamacpp.CommonParams()
    params.hostnames, params.offline, params.ui = ["127.0.0.1"], True, False
    params.n_ctx, params.n_parallel, params.endpoint_metrics = 1024, 1, True
    params.model.path = flags["--model"]
    if "--lora" in flags:
        adapter = xllamacpp.CommonAdapterLoraInfo()
        adapter.path, adapter.scale = flags["--lora"], 1.0
        params.lora_adapters = [adapter]
    kind = "COMMON_SPECULATIVE_TYPE_" + flags["--spec-type"].upper().replace("-", "_")
    params.speculative.types = [xllamacpp.common_speculative_type[kind]]
    draft = params.speculative.draft
    draft.mparams.path, draft.n_max = flags["--model-draft"], int(flags["--spec-draft-n-max"])
    # By default keys and values are rounded to float16, which can flip a near tie.
    params.flash_attn_type = xllamacpp.llama_flash_attn_type.LLAMA_FLASH_ATTN_TYPE_DISABLED
    for model in (params, draft):
        model.cache_type_k = model.cache_type_v = xllamacpp.ggml_type.GGML_TYPE_F32
        # Its threads wait by spinning, so on a busy machine several are far slower than one.
        model.cpuparams.n_threads = model.cpuparams_batch.n_threads = 1
    return xllamacpp.Server(params)


def complete(server: xllamacpp.Server, prompt: list[int], limit: int) -> list[int]:
    """Over loopback, because the binding's own call returns text and no tokens."""
    body = {"prompt": prompt, "n_predict": limit, "temperature": 0, "return_tokens": True}
    url, headers = f"{server.listening_address}/completion", {"Content-Type": "application/json"}
    direct = request.build_opener(request.ProxyHandler({}))
    post = request.Request(url, json.dumps(body).encode(), headers)
    with direct.open(post, timeout=600) as reply:
        return json.load(reply)["tokens"]


def main(work: Path, source: Path, python: str) -> None:
    os.chdir(work)  # The card's GGUF paths are relative.
    job = json.loads(Path("job.json").read_text())
    *steps, serve = map(shlex.split, job["commands"]["llama.cpp"].split(" && "))
    flags = read_flags(serve, source)
    if len(steps) == 1:  # Only an adapter's command converts the target too.
        steps.insert(0, [*steps[0][:2], job["target"], "--outfile", flags["--model"]])
    for words in steps:
        if words[0] == "python":
            words = [python, source / words[1], *words[2:], "--outtype", "f32"]
        subprocess.run(words, check=True)

    server = start(flags)
    outputs = [complete(server, prompt, job["new_tokens"]) for prompt in job["prompts"]]
    lines = server.handle_metrics().splitlines()
    counters = dict(line.rsplit(" ", 1) for line in lines if line.startswith("llamacpp:"))
    result = {
        "version": f"xllamacpp {version('xllamacpp')}",
        "outputs": outputs,
        "verifications": int(counters["llamacpp:spec_decode_num_drafts_total"]),
        "accepted": int(counters["llamacpp:spec_decode_num_accepted_tokens_total"]),
    }
    Path("llama.cpp.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
