"""Our GGUF files and folders beside the converter and the servers that `make servers` installs."""

import shlex
import string
import subprocess
from dataclasses import replace

import gguf
import orjson
import pytest
import torch
import transformers
from tokenizers import Tokenizer

from asyncdflash.generate.engines.vllm_process import environment
from asyncdflash.model.drafter.folder import load_drafter, save_drafter
from asyncdflash.model.drafter.kinds import KINDS
from benchmarks.servers.llama_server import EXACT, INSTALLED, complete, counters, llama_server
from tests.runs import ROOT, Run, write_rows
from tests.targets import CHAT_TEMPLATE, tiny_config, tiny_tokenizer

PYTHON = ROOT / ".tools/vllm/bin/python"  # It has sentencepiece, which the converter imports.
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not (INSTALLED.exists() and PYTHON.exists()), reason="needs `make servers`"),
]
# One process converts every file. It knows tokenizers by a checksum, so it is told ours.
CONVERT = """
import json, sys, conversion.base, convert_hf_to_gguf
conversion.base.TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
for sys.argv[1:] in json.loads(sys.argv[1]):
    convert_hf_to_gguf.main()
"""
# The converter makes these up from the folder's name and its card.
DESCRIPTIVE = (
    "general.name",
    "general.basename",
    "general.tags",
    "general.finetune",
    "GGUF.kv_count",
)
PROMPTS = [f"say {letter}" for letter in "abcd"]
RUNS = {kind: {"drafter.kind": kind} for kind in KINDS} | {
    "own-heads": {"drafter.heads": 8, "drafter.kv_heads": 4, "drafter.head_dim": 64},
    "dspark-bonus": {"drafter.kind": "dspark", "drafter.sample_from_anchor": False},
    "lilicorr-wide": {"drafter.kind": "lilicorr", "drafter.lilicorr_hidden_size": 288},
}
UNUSUAL = {
    "windows": (64, None),
    "rope": {
        "rope_type": "yarn",
        "rope_theta": 5e4,
        "factor": 4,
        "original_max_position_embeddings": 512,
    },
    "logit_multiplier": 0.5,
    "logit_cap": 30.0,
}


def convert(*jobs):
    words = orjson.dumps([list(map(str, job)) for job in jobs])
    variables = environment(str(PYTHON), []) | {"PYTHONPATH": str(INSTALLED / "source/gguf-py")}
    subprocess.run(
        [PYTHON, "-c", CONVERT, words], cwd=INSTALLED / "source", env=variables, check=True
    )


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """A target that writes letters and is wide enough for a selector, and a run of each kind."""
    work = tmp_path_factory.mktemp("llama_cpp")
    core = orjson.loads(tiny_tokenizer().backend_tokenizer.to_str())
    core["model"]["vocab"]["QQ"], core["model"]["merges"] = 260, [["Q", "Q"]]  # It needs a merge.
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(orjson.dumps(core).decode()),
        eos_token="<|end|>",
        chat_template=CHAT_TEMPLATE,
    )
    torch.manual_seed(0)
    sizes = {"hidden_size": 288, "head_dim": 32, "initializer_range": 0.055}
    model = transformers.AutoModelForCausalLM.from_config(
        tiny_config(**sizes, tie_word_embeddings=False)
    )
    others = torch.ones(264, dtype=torch.bool)
    others[tokenizer(string.ascii_lowercase)["input_ids"]] = False
    model.lm_head.weight.data[others] = 0
    model.lm_head.weight.data *= 8
    model.save_pretrained(work / "target")
    tokenizer.save_pretrained(work / "target")
    data = write_rows(work / "prompts.jsonl", [{"prompt": prompt} for prompt in PROMPTS])
    for name, own in RUNS.items():
        changes = own | {"drafter.block_size": 5, "drafter.layers": 2}
        changes |= {"generate.max_new_tokens": 48, "generate.temperature": 0, "train.steps": 32}
        changes |= {"train.lr": 0.002, "workers.targets": ["cpu"], "workers.drafters": ["cpu"]}
        Run(work / "target", data, work / name, changes).train()
    saved = load_drafter(str(work / "dflash2"))
    save_drafter(
        work / "unusual/drafter", replace(saved.spec, **UNUSUAL), saved.weights, saved.target
    )
    jobs = [(work / "target", "--outfile", work / "target.gguf", "--outtype", "f32")]
    for name in (*RUNS, "unusual"):
        for kind in ("f16", "q8_0"):
            output = "--outfile", work / name / f"theirs-{kind}.gguf", "--outtype", kind
            jobs.append((work / name / "drafter", "--target-model-dir", work / "target", *output))
    convert(*jobs)
    return work


def contents(path):
    reader = gguf.GGUFReader(path)
    keys = {key: (field.types, field.contents()) for key, field in reader.fields.items()}
    tensors = {t.name: (t.tensor_type, t.shape.tolist(), t.data.tobytes()) for t in reader.tensors}
    return {key: value for key, value in keys.items() if key not in DESCRIPTIVE}, tensors


def exported(cli, work, name, out, *flags):
    places = "--out", out, "--target-gguf", work / "target.gguf"
    return cli("export", work / name / "drafter", *places, *flags, "--json").json


@pytest.mark.parametrize("kind", ["f16", "q8_0"])
@pytest.mark.parametrize("name", [*RUNS, "unusual"])
def test_our_file_has_the_keys_and_the_tensors_of_the_converters(cli, work, tmp_path, name, kind):
    exported(cli, work, name, tmp_path / "ours.gguf", "--quantize", kind)
    keys, tensors = contents(tmp_path / "ours.gguf")
    their_keys, their_tensors = contents(work / name / f"theirs-{kind}.gguf")
    assert keys.pop("asyncdflash.format") and keys == their_keys
    assert tensors.keys() == their_tensors.keys()
    assert [name for name in tensors if tensors[name] != their_tensors[name]] == []


def answers(server, work):
    tokenizer = transformers.AutoTokenizer.from_pretrained(work / "target")
    chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    rows = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    return [complete(server, row, 48)["tokens"] for row in rows]


@pytest.fixture(scope="module")
def plain(work):
    with llama_server("--model", work / "target.gguf", *EXACT) as server:
        return answers(server, work)


@pytest.mark.parametrize("name", RUNS)
def test_llama_cpp_accepts_as_much_as_eval_with_the_printed_command(
    cli, work, plain, tmp_path, name
):
    data = "--data", work / "prompts.jsonl", "--max-new-tokens", 48
    expected = cli("eval", work / name, *data, "--json").json["acceptance_length"]
    assert expected > 1.2
    for flags in ((), ("--quantize", "q8_0"), ("--draft-vocab", 64)):
        command = exported(cli, work, name, tmp_path / "ours.gguf", *flags)["serve"]["llama.cpp"]
        with llama_server(*shlex.split(command, comments=True)[1:], *EXACT) as server:
            assert answers(server, work) == plain
            verifications, accepted = counters(server)
        # A draft vocabulary rules out tokens that this target never writes, so it may do better.
        ratio = (1 + accepted / verifications) / expected
        assert ratio > 0.94 and (ratio < 1.06 or "--draft-vocab" in flags), flags


def test_a_file_that_llama_quantize_made_from_ours_is_not_ours(cli, work, tmp_path):
    ours, theirs = tmp_path / "ours.gguf", tmp_path / "theirs.gguf"
    exported(cli, work, "dflash", ours)
    subprocess.run([INSTALLED / "bin/llama-quantize", ours, theirs, "q4_0", "1"], check=True)
    done = cli("export", work / "dflash", "--out", theirs, "--target-gguf", work / "target.gguf")
    assert done.status == 2 and "another --out" in done.err
