"""`bench` against the real llama.cpp and vLLM that `make servers` installs."""

import os
import signal
import subprocess
from contextlib import contextmanager, suppress

import httpx2
import orjson
import pytest
from prometheus_client.parser import text_string_to_metric_families

from asyncdflash.config import TargetConfig, load_config
from asyncdflash.evaluate import evaluate
from asyncdflash.generate.engines.vllm_process import environment
from asyncdflash.model.target.families import LLAMA_CPP
from asyncdflash.model.target.pretrained import weight_files
from tests.generate.test_servers import SERVE, VLLM
from tests.generate.test_vllm import until
from tests.runs import ROOT, Run
from tests.runtime.test_cluster import free_port
from tests.serve.stand_in import Clock, StandIn
from tests.targets import SMOLLM2, tiny_tokenizer

LLAMA = ROOT / ".tools/llama-server"
NEW_TOKENS = 48
pytestmark = [
    pytest.mark.slow,
    pytest.mark.hub,
    pytest.mark.skipif(not (VLLM.exists() and LLAMA.exists()), reason="needs `make servers`"),
]


@pytest.fixture(autouse=True)
def private(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-made-up-for-tests")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A DFlash, the one kind that vLLM's CPU build takes, and what `eval` says of it."""
    folder = tmp_path_factory.mktemp("served")
    changes = {"drafter.kind": "dflash", "drafter.layers": 1, "drafter.block_size": 4}
    changes |= {"drafter.mlp_size": 256, "data.limit": 40, "data.holdout": 3, "train.steps": 40}
    changes |= {"train.optimizer": "muon", "train.lr": 0.005, "train.anchors": 64}
    changes |= {"workers.targets": ["cpu"], "workers.drafters": ["cpu"]}
    run = Run(SMOLLM2, ROOT / "configs/quickstart/answers.jsonl", folder / "run", changes).train()
    lines = (ROOT / "configs/quickstart/prompts.jsonl").read_text().splitlines(keepends=True)
    run.prompts = folder / "prompts.jsonl"
    run.prompts.write_text("".join(lines[-4:]))
    flags = {"data.paths": [str(run.prompts)], "generate.max_new_tokens": NEW_TOKENS}
    run.length = evaluate(load_config(flags=flags), str(run.out)).acceptance_length
    assert run.length > 1.15  # so that a server which accepts nothing is not within 6%
    return run


@contextmanager
def serving(*command):
    port = str(free_port())
    variables = environment(str(VLLM), []) | {"VLLM_CPU_KVCACHE_SPACE": "1", "HF_HUB_OFFLINE": "1"}
    url = f"http://127.0.0.1:{port}"

    def is_up():
        assert server.poll() is None
        with suppress(httpx2.ConnectError):
            return httpx2.get(f"{url}/health", trust_env=False).is_success

    command = *command, "--host", "127.0.0.1", "--port", port
    with subprocess.Popen(command, env=variables, start_new_session=True) as server:
        try:
            until(is_up, 400)
            yield url
        finally:
            os.killpg(server.pid, signal.SIGKILL)


def measured(cli, run, url, *words):
    """The result, and its findings less those that follow from this machine's speed."""
    words = "--data", run.prompts, "--drafter", run.out, f"--max-new-tokens={NEW_TOKENS}", *words
    result = cli("bench", "--endpoint", f"{url}/v1", *words, "--json").json
    print(result["acceptance_length"], "beside eval's", run.length)
    timed = (
        "Too few drafted",
        "The drafter is good",
        "The prompts take",
    )
    return result, [one for one in result["findings"] if not one.startswith(timed)]


def paths(value, path=""):
    if isinstance(value, list) and value and isinstance(value[0], dict):
        value = dict(enumerate(value[:1]))
    if not isinstance(value, dict):
        return {path} if value is not None else set()
    return {one for key, inner in value.items() for one in paths(inner, f"{path}/{key}")}


def check_stand_in(url, name, **flags):
    """All that the stand-in says, the real server says too."""
    ours = StandIn(name, Clock(), tiny_tokenizer(), {}, drafted=3, **flags)
    routes = ["/v1/models", *["/props"] * (name == LLAMA_CPP)]
    pairs = [(ours.get(one)[1], httpx2.get(url + one, trust_env=False).json()) for one in routes]
    body = {"max_tokens": 8, "return_token_ids": True, "verbose": True, "return_tokens": True}
    chat = {"messages": [{"role": "user", "content": "Count to ten."}]}
    for route, ask in ("chat/completions", chat), ("completions", {"prompt": [504, 505]}):
        reply = httpx2.post(f"{url}/v1/{route}", json=body | ask, trust_env=False, timeout=100)
        pairs.append((ours.post(body | ask)[1], reply.json()))
    for made_up, real in pairs:
        assert paths(made_up) <= paths(real)
    made_up, real = (
        {one.name for family in text_string_to_metric_families(page) for one in family.samples}
        for page in (ours.page(), httpx2.get(f"{url}/metrics", trust_env=False).text)
    )
    assert {name.removesuffix("_total") for name in made_up} <= {
        name.removesuffix("_total") for name in real
    }


def test_llama_cpp(cli, run, tmp_path):
    folder = weight_files(TargetConfig(model=SMOLLM2))[0].parent
    for name, words in {
        "target": [folder],
        "drafter": [run.out / "drafter", "--target-model-dir", folder],
    }.items():
        words += ["--outfile", tmp_path / f"{name}.gguf", "--outtype", "f16"]
        command = [VLLM, LLAMA / "source/convert_hf_to_gguf.py", *words]
        subprocess.run(command, env=environment(str(VLLM), []), check=True)
    plain = (
        LLAMA / "bin/llama-server",
        "--model",
        tmp_path / "target.gguf",
        "--metrics",
        "--offline",
    )
    plain += "--threads", "1", "--ctx-size", "2048"
    drafting = *plain, "--model-draft", tmp_path / "drafter.gguf", "--spec-type", "draft-dflash"
    drafting += "--spec-draft-n-max", "3"
    with serving(*drafting) as url, serving(*plain) as baseline:
        result, findings = measured(cli, run, url, "--baseline", f"{baseline}/v1")
        assert result["acceptance_length"] == pytest.approx(run.length, rel=0.06)
        assert (findings, result["drafted_tokens"], result["other_traffic"]) == ([], 3, False)
        assert result["speedup"] > 0
        check_stand_in(url, LLAMA_CPP)
    with serving(
        *plain, "--repeat-penalty", "1.3", "--chat-template", "zephyr", "--no-jinja"
    ) as url:
        _, (idle, template, sampling) = measured(cli, run, url)
    assert "not drafting" in idle and "chat template" in template and "penalties" in sampling


def test_vllm(cli, run):
    speculation = {"method": "dflash", "model": f"{run.out}/drafter", "num_speculative_tokens": 3}
    command = VLLM, "-c", SERVE, "serve", SMOLLM2, "--dtype", "float32", "--enforce-eager"
    command += "--max-model-len", "512", "--max-num-seqs", "4", "--max-num-batched-tokens", "512"
    command += "--speculative-config", orjson.dumps(speculation).decode()
    with serving(*command) as url:
        result, findings = measured(cli, run, url)
        assert result["acceptance_length"] == pytest.approx(run.length, rel=0.06)
        assert (findings, result["drafted_tokens"]) == ([], 3)
        assert result["other_traffic"] is False
        check_stand_in(url, "vLLM")
