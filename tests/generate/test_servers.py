"""Writing answers with the real vLLM and llama.cpp that `make servers` installs."""

import os
import re
import signal
import subprocess
from contextlib import contextmanager, suppress

import httpx2
import psutil
import pytest

from asyncdflash.config import TargetConfig
from asyncdflash.data.chat.dialect import thinking_switches
from asyncdflash.data.chat.template import ChatTemplate
from asyncdflash.generate.endpoint import sendable
from asyncdflash.generate.engines.vllm_process import environment
from asyncdflash.model.target.pretrained import weight_files
from benchmarks.servers.llama_server import INSTALLED, llama_server
from tests.data import chats
from tests.data.chats import assistant, user
from tests.generate.rows import read_rows, write_rows
from tests.generate.test_vllm import alive, until
from tests.runs import ROOT
from tests.runtime.test_cluster import free_port
from tests.targets import SMOLLM2, save_tiny_target, tiny_tokenizer

VLLM, LLAMA = ROOT / ".tools/vllm/bin/python", INSTALLED
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not (VLLM.exists() and LLAMA.exists()), reason="needs `make servers`"),
]
# The CPU build's `vllm` command fails to find its own version, as the package has another name.
SERVE = """
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser
parser = FlexibleArgumentParser()
ServeSubcommand().subparser_init(parser.add_subparsers())
ServeSubcommand.cmd(parser.parse_args())
"""
CITY = {"city": {"type": "string", "description": "Its name"}}
SCHEMA = {"type": "object", "properties": CITY, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "The weather in a city", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALLED = [user("Oslo?"), assistant("", tool_calls=[chats.call()]), {"role": "tool", "content": "4"}]
WITH_TOOLS = [{"messages": CALLED[:end], "tools": TOOLS} for end in (1, 3)]


@pytest.fixture(autouse=True)
def private(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-made-up-for-tests")
    monkeypatch.setenv("DO_NOT_TRACK", "1")


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """A tiny target whose heads are wide enough for vLLM, and which asks for a penalty."""
    folder = save_tiny_target(tmp_path_factory.mktemp("wide"), hidden_size=128, head_dim=32)
    (folder / "generation_config.json").write_text('{"eos_token_id": 2, "repetition_penalty": 1.3}')
    return folder


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "target.gguf"
    folder = weight_files(TargetConfig(model=SMOLLM2))[0].parent
    command = [VLLM, LLAMA / "source/convert_hf_to_gguf.py", folder, "--outfile", path]
    subprocess.run([*command, "--outtype", "f16"], env=environment(str(VLLM), []), check=True)
    return path


@contextmanager
def llama_cpp(model, template=None):
    flags = ["--chat-template-file", template] if template else []
    with llama_server("--model", model, *flags) as server:
        yield str(server.base_url).rstrip("/")


def written(cli, target, rows, out, *words):
    """Run `generate`, check that `data` counts its tokens, and return each row's ids."""
    data = write_rows(out.with_suffix(".input"), rows)
    places = "--target", target, "--data", data, "--out", out
    result = cli("generate", *places, "--set=generate.max_new_tokens=24", *words, "--json").json
    assert result["answers"] == len(rows)
    kept = [{"messages": row["messages"]} for row in read_rows(out)]
    recorded = [{"messages": row["messages"][:-1]} | {"tools": TOOLS} for row in kept]
    recorded = write_rows(out.with_suffix(".recorded"), recorded)
    flags = "--target", target, "--set=data.answer_last=false", "--json"
    counts = [cli("data", path, *flags).json["supervised_tokens"] for path in (out, recorded)]
    assert counts[0] - counts[1] == result["tokens"]
    return [row["answer_tokens"]["answers"][0]["ids"] for row in read_rows(out)]


def test_train_answers_with_vllm_through_a_kill_and_as_transformers_does(
    tiny_run, target, tmp_path
):
    tiny_run.target = target
    rows = [{"prompt": f"Question {n}"} for n in range(400)]
    tiny_run.data = write_rows(tmp_path / "prompts.jsonl", rows)
    changes = {"generate.engine": "vllm", "generate.python": str(VLLM)}
    run = tiny_run.but(changes | {"generate.max_new_tokens": 48})
    journal = run.out / "answers.jsonl.journal"
    with run.start() as process:
        try:
            until(lambda: journal.exists() and journal.read_bytes().count(b"role") > 3, 400)
            started = [one.pid for one in psutil.Process(process.pid).children(recursive=True)]
        finally:
            process.kill()
    assert started and journal.read_bytes().count(b'"role"') < 400
    until(lambda: not alive(started), 30)
    assert (run.train().out / "drafter/model.safetensors").exists()
    assert journal.read_bytes().count(b'"role"') == 400
    plain = run.but({"generate.engine": "transformers"}, out=tmp_path / "plain").train()
    pairs = zip(*(read_rows(one.out / "answers.jsonl") for one in (run, plain)), strict=True)
    assert sum(one != other for one, other in pairs) <= 2  # near ties


def test_a_plain_vllm_server_answers_rows_with_tools(cli, target, tmp_path):
    port = str(free_port())
    command = [VLLM, "-c", SERVE, "serve", target, "--host", "127.0.0.1", "--port", port]
    command += ["--dtype", "float32", "--enforce-eager"]
    variables = environment(str(VLLM), []) | {"VLLM_CPU_KVCACHE_SPACE": "1", "HF_HUB_OFFLINE": "1"}
    url = f"http://127.0.0.1:{port}/v1"

    def is_up():
        assert server.poll() is None
        with suppress(httpx2.ConnectError):
            return httpx2.get(f"{url}/models", trust_env=False).is_success

    with subprocess.Popen(command, env=variables, start_new_session=True) as server:
        try:
            until(is_up, 400)
            written(cli, target, WITH_TOOLS, tmp_path / "tools.jsonl", "--endpoint", url)
            rows = [{"prompt": f"Question {n}"} for n in range(8)]
            served = written(cli, target, rows, tmp_path / "served.jsonl", "--endpoint", url)
        finally:
            os.killpg(server.pid, signal.SIGKILL)
    assert served == written(cli, target, rows, tmp_path / "local.jsonl")


@pytest.mark.hub
def test_llama_cpp_answers_rows_with_tools(cli, gguf, tmp_path):
    rows = [*WITH_TOOLS, {"prompt": "Say hello."}]
    with llama_cpp(gguf) as url:
        words = "--endpoint", url, f"--set=generate.endpoint_model={gguf.name}"
        served = written(cli, SMOLLM2, rows, tmp_path / "served.jsonl", *words)
    assert served[2:] == written(cli, SMOLLM2, rows[2:], tmp_path / "local.jsonl")


# For each family's template, as llama.cpp ships it: the tokens that end a call and a turn, and
# what opens its reasoning.
FAMILIES = {
    "Qwen-Qwen3-0.6B": ("<|im_end|>", "<|im_end|>", "<think>\n"),
    "Qwen3.5-4B": ("<|im_end|>", "<|im_end|>", ""),
    "google-gemma-4-31B-it": ("<|tool_response>", "<turn|>", "<|channel>thought\n"),
    "openai-gpt-oss-120b": ("<|call|>", "<|return|>", "<|channel|>analysis<|message|>"),
    "GLM-4.7-Flash": ("<|observation|>", "<|user|>", ""),
}


@pytest.mark.hub
@pytest.mark.parametrize("family", FAMILIES)
def test_each_familys_answers_follow_the_prompts_that_llama_cpp_builds(gguf, family):
    path = LLAMA / f"source/models/templates/{family}.jinja"
    tokenizer, (end_of_call, end, opener) = tiny_tokenizer(path.read_text()), FAMILIES[family]
    special = re.findall(r"<\|\w+\|?>|<\w+\|>", path.read_text())
    tokenizer.add_tokens(sorted({*special}), special_tokens=True)
    plain = sendable([*CALLED, assistant("Cold."), user("Thanks"), assistant("Bye.")])
    reasoned = [m | {"reasoning_content": "Hm"} if m["role"] == "assistant" else m for m in plain]
    with llama_cpp(gguf, path) as url:
        for thinking, messages in (False, plain), (True, reasoned):
            template = ChatTemplate(tokenizer, thinking)
            found = chats.answers(chats.sequences(template, chats.chat(*messages, tools=TOOLS)))
            # Unlike the other servers, it would override a template that drops earlier reasoning.
            switches = thinking_switches(thinking) | {"preserve_reasoning": False}
            body = {"tools": TOOLS, "chat_template_kwargs": switches}
            turns = zip((1, 3, 5), (end_of_call, end, end), found, strict=True)
            for turn, last, (prompt, answer) in turns:
                request = body | {"messages": messages[:turn]}
                reply = httpx2.post(f"{url}/apply-template", json=request, trust_env=False)
                # The server has SmolLM2's first token, and this tokenizer has none.
                served = reply.json()["prompt"]
                assert tokenizer.decode(prompt) in (served, served.removeprefix("<|im_start|>"))
                text = tokenizer.decode(answer)
                assert text.endswith(last) and answer[-1] in template.dialect.stop_tokens
                assert text.startswith(f"{opener}Hm") if thinking else "think>" not in text
