import dataclasses

import orjson
import pytest
import torch

from asyncdflash.model.drafter.folder import save_drafter
from asyncdflash.model.drafter.initial import initial_weights
from asyncdflash.model.drafter.kinds import DFlash
from asyncdflash.model.drafter.spec import DrafterSpec
from asyncdflash.model.target.pretrained import auto_class
from asyncdflash.outputs.results import EvalResult
from asyncdflash_cli.drafter import describe
from tests.targets import save_tiny_target, tiny_config, tiny_tokenizer

QUESTIONS = ["What is 2 + 2?", "Name a colour.", "Why?", "Count to ten, slowly.", "Hello"]
SPEC = DrafterSpec(
    layers=1,
    block_size=4,
    target_layers=(0, 2),
    target_depth=4,
    hidden_size=32,
    vocab_size=264,
    heads=4,
    kv_heads=2,
    head_dim=16,
    mlp_size=32,
    norm_eps=1e-6,
    max_positions=2048,
    rope={"rope_type": "default", "rope_theta": 10000.0},
    logit_multiplier=1.0,
    logit_cap=None,
    windows=(None,),
    mask_token_id=3,
    kind=DFlash(),
)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A target that says few tokens, so that a random drafter is often right, and its drafter."""
    folder = tmp_path_factory.mktemp("eval")
    torch.manual_seed(0)
    config = tiny_config("qwen3")
    model = auto_class(config).from_config(config).eval().requires_grad_(False)
    head = model.lm_head.weight
    head[40] *= 100
    head[41] = -head[40]
    head[2] *= 15
    model.save_pretrained(folder / "target")
    tiny_tokenizer().save_pretrained(folder / "target")
    weights = {
        name: torch.randn_like(weight) * 0.3 if weight.ndim == 2 else weight
        for name, weight in initial_weights(SPEC, head, 0).items()
    }
    save_drafter(folder / "drafter", SPEC, weights, str(folder / "target"))
    rows = [{"prompt": QUESTIONS[0]}, {"text": "No prompt here."}]
    for question in QUESTIONS[1:]:
        turns = [("user", question), ("assistant", "No."), ("user", "And?"), ("assistant", "Yes.")]
        rows.append({"messages": [{"role": role, "content": text} for role, text in turns]})
    (folder / "data.jsonl").write_bytes(b"\n".join(map(orjson.dumps, rows)))
    return folder, model


def arguments(folder, device="cpu"):
    data = folder / "data.jsonl"
    return "eval", folder / "drafter", "--data", data, "--set", f"workers.targets={device}"


def test_rounds_equal_the_authors_decoder(made, cli, monkeypatch):
    folder, model = made
    outcome = cli(*arguments(folder), "--max-new-tokens", 22, "--limit", 4, "--json")
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    # Imported here, so that the GPU test below runs where the package is absent.
    from dflash.model import DFlashDraftModel, dflash_generate

    judge = DFlashDraftModel.from_pretrained(folder / "drafter", dtype=torch.float32)
    rounds, lengths = [], []
    for question in QUESTIONS[:4]:
        prompt = tiny_tokenizer().encode(f"<|start|>user\n{question}<|end|>\n<|start|>assistant\n")
        stats = dflash_generate(judge, model, torch.tensor([prompt]), 22, [2], return_stats=True)
        rounds += stats.acceptance_lengths
        lengths.append(stats.num_output_tokens)
    assert len(set(rounds)) > 2 and min(lengths) < max(lengths) == 22
    result = outcome.json
    assert (result["prompts"], result["tokens"], result["identical"]) == (4, sum(lengths), True)
    assert result["acceptance_length"] == sum(rounds) / len(rounds)
    assert result["acceptance_by_slot"] == [
        sum(count > slot for count in rounds) / len(rounds) for slot in (1, 2, 3)
    ]
    assert 1 < result["lookup_acceptance_length"] <= 4
    assert "1 rows have no user's turn" in outcome.err and "line 2" in outcome.err


def test_sampling_is_seeded_and_claims_no_identity(made, cli):
    flags = "--max-new-tokens", 8, "--temperature", 30, "--top-k", 3, "--top-p", 0.99, "--json"
    runs = [cli(*arguments(made[0]), *flags, "--set", f"seed={n}").json for n in (0, 0, 1)]
    slots = [run["acceptance_by_slot"] for run in runs]
    assert slots[0] == slots[1] != slots[2]
    assert runs[0]["identical"] is None


def test_answers_of_one_token_have_no_acceptance_length(made, cli):
    outcome = cli(*arguments(made[0]), "--max-new-tokens", 1)
    assert outcome.status == 0 and "every answer ended at its first token" in outcome.out


def test_a_wrong_verifier_is_reported(made, cli, monkeypatch):
    monkeypatch.setattr("asyncdflash.generate.speculative.agreement", lambda a, b: len(a))
    result = cli(*arguments(made[0]), "--max-new-tokens", 12, "--json").json
    assert result["identical"] is False
    assert "differs from plain greedy decoding" in describe(EvalResult(**result))


def test_prompts_that_are_too_long_are_a_finding(made, cli):
    words = *arguments(made[0]), "--max-new-tokens", 2, "--json"
    assert "leaves some out" not in str(cli(*words).json["findings"])
    result = cli(*words, "--set", "data.max_length=36").json
    assert f"leaves some out: {5 - result['prompts']} prompts are over 35" in result["findings"][0]


def test_the_text_admits_a_slowdown(made, cli):
    result = EvalResult(**cli(*arguments(made[0]), "--max-new-tokens", 2, "--json").json)
    assert "slower" in describe(dataclasses.replace(result, speedup=0.8))
    assert "slower" not in describe(dataclasses.replace(result, speedup=1.2))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--temperature", -1], "generate.temperature"),
        (["--max-new-tokens", 5000], "2,048 positions"),
        (["--set", "data.max_length=8"], "no usable prompt"),
        (["--set", "workers.targets=cuda:99"], "no device cuda:99"),
        (["--set", "generate.endpoint=http://127.0.0.1"], "cannot use generate.endpoint"),
    ],
)
def test_bad_input_is_named(made, cli, flags, cause):
    outcome = cli(*arguments(made[0]), *flags)
    assert outcome.status == 2 and cause in outcome.err


def test_another_target_is_refused(made, cli, tmp_path):
    outcome = cli(*arguments(made[0]), "--target", save_tiny_target(tmp_path, hidden_size=16))
    assert outcome.status == 2 and "hidden_size is 32 in the drafter" in outcome.err


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_both_commands_run_on_a_gpu(made, cli, tmp_path):
    folder = made[0]
    exact = cli(*arguments(folder, "cuda"), "--set", "target.dtype=float32", "--json").json
    assert (exact["device"], exact["identical"]) == ("cuda:0", True)
    sampled = cli(*arguments(folder, "cuda"), "--temperature", 30, "--top-p", 0.9, "--json").json
    assert sampled["dtype"] == "bfloat16" and sampled["verifications"]
    inputs = "--target", folder / "target", "--data", folder / "data.jsonl"
    flags = "--out", tmp_path / "out.jsonl", "--set", "generate.max_new_tokens=16", "--json"
    assert cli("generate", *inputs, *flags).json["answers"] == 9
