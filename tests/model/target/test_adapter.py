"""Adapters as targets. The judge is peft's own unmerged model."""

import shlex
import shutil

import orjson
import pytest
import safetensors.torch
import torch
import transformers

from asyncdflash.config import TargetConfig, load_config
from asyncdflash.errors import InputError
from asyncdflash.model.target.features import Target
from asyncdflash.model.target.pretrained import load_model, load_model_config, load_tokenizer
from asyncdflash.model.target.served import Served
from asyncdflash.outputs.serving import Drafting, commands_for
from asyncdflash.plan.planner import make_plan
from tests.runs import Run, broken_at, write_rows
from tests.targets import CHAT_TEMPLATE, save_tiny_adapter, save_tiny_target, tiny_tokenizer

pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TOKENS = torch.tensor([[5, 9, 77, 3, 200, 263, 9]])
EVERY = ["vLLM", "SGLang", "llama.cpp"]
TABLES = ["embed_tokens", "lm_head"]
# Each variant's options, and the servers that can apply it without a merge.
VARIANTS = {
    "plain": ({}, EVERY),
    "rank-stabilised": ({"use_rslora": True}, ["vLLM"]),
    "dora": ({"use_dora": True}, []),
    "alpha by layer": ({"alpha_pattern": {"q_proj": 20}}, []),
    "saved tables": ({"modules_to_save": TABLES}, []),
    "saved head": ({"modules_to_save": ["lm_head"]}, []),
    "adapted head": ({"target_modules": ["q_proj", "lm_head"]}, []),
    "adapted embedding": ({"target_modules": ["q_proj", "embed_tokens"]}, []),
    "added tokens": ({"vocab_size": 272, "modules_to_save": TABLES}, []),
    "trained tokens": ({"vocab_size": 272, "trainable_token_indices": [9, 270]}, []),
}


def named(folder, **keys):
    return TargetConfig(model=str(folder), **keys)


def edit(path, **changes):
    path.write_bytes(orjson.dumps(orjson.loads(path.read_bytes()) | changes))


def assert_same(model, judge):
    """The drafter's borrowed tables must give what the judge's layers give."""
    expected = judge(TOKENS, output_hidden_states=True)
    torch.testing.assert_close(model(TOKENS).logits, expected.logits, atol=1e-4, rtol=1e-4)
    target, states = Target(model, [0, 2]), expected.hidden_states
    torch.testing.assert_close(target.embedding[TOKENS], states[0])
    torch.testing.assert_close(states[-1] @ target.head.T, expected.logits, atol=1e-4, rtol=1e-4)


@pytest.fixture(scope="module")
def untied(tmp_path_factory):
    return save_tiny_target(tmp_path_factory.mktemp("untied"), "qwen3")


@pytest.fixture
def adapter(tiny_target, tmp_path):
    save_tiny_adapter(tmp_path / "adapter", tiny_target)
    return tmp_path / "adapter"


@pytest.mark.parametrize(
    "tied", [True, pytest.param(False, marks=pytest.mark.slow)], ids=["tied", "untied"]
)
@pytest.mark.parametrize("variant", VARIANTS)
def test_each_variant_computes_and_merges_as_peft_does(
    variant, tied, tiny_target, untied, tmp_path, cli
):
    options, servers = VARIANTS[variant]
    target = named(tmp_path / "adapter")
    judge = save_tiny_adapter(target.model, tiny_target if tied else untied, **options)
    assert_same(load_model(target, "cpu"), judge)
    assert load_model_config(target).vocab_size == options.get("vocab_size", 264)
    assert Served.of(target).unmerged_in == servers
    assert cli("merge", target.model, "--out", tmp_path / "merged", "--json").json["written"]
    assert_same(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), judge)


def test_an_adapter_with_no_tokenizer_gives_the_losses_of_its_merged_model(tiny_run, tmp_path, cli):
    judge = save_tiny_adapter(tmp_path / "adapter", tiny_run.target)
    judge.merge_and_unload().save_pretrained(tmp_path / "merged")
    tiny_tokenizer().save_pretrained(tmp_path / "merged")
    adapted, merged, base = (
        Run(target, tiny_run.data, tmp_path / f"run of {target.name}", {"train.steps": 4})
        for target in (tmp_path / "adapter", tmp_path / "merged", tiny_run.target)
    )
    assert broken_at(adapted, 2).train().losses == pytest.approx(merged.train().losses, abs=1e-4)
    assert base.train().losses != pytest.approx(merged.losses, abs=1e-3)

    prompts = write_rows(tmp_path / "prompts.jsonl", [{"prompt": "count"}])
    short = "--data", prompts, "--set", "generate.max_new_tokens=12"
    assert cli("eval", adapted.out, *short, "--json").json["target"] == str(adapted.target)
    for run in (adapted, merged):
        assert not cli("generate", "--target", run.target, *short, "--out", run.out / "a").status
    first, second = (orjson.loads((run.out / "a").read_bytes()) for run in (adapted, merged))
    assert first["messages"] == second["messages"]
    serve = cli("export", adapted.out, "--out", tmp_path / "drafter", "--json").json["serve"]
    assert f"vllm serve {tiny_run.target} " in serve["vLLM"]
    assert f"--lora-modules adapter={adapted.target} " in serve["vLLM"]
    assert not cli("report", adapted.out).status
    assert "--lora adapter.gguf" in (adapted.out / "report.html").read_text()

    edit(adapted.target / "adapter_config.json", lora_alpha=7)
    with pytest.raises(InputError, match=r"target\.model: weights"):
        adapted.train()


def test_it_shares_its_bases_bundle(adapter, tiny_target):
    plans = [make_plan(load_config(flags={"target.model": str(t)})) for t in (adapter, tiny_target)]
    assert plans[0].config.compile.target and plans[0].key_fields() == plans[1].key_fields()


def test_a_four_bit_base_is_not_rounded_again(tmp_path, cli):
    pytest.importorskip("bitsandbytes")
    options = transformers.BitsAndBytesConfig(load_in_4bit=True, llm_int8_skip_modules=[])
    # On a CPU with bfloat16 instructions, bitsandbytes needs every width to be a multiple of 32.
    full = save_tiny_target(tmp_path / "full", "qwen3", hidden_size=64, vocab_size=288)
    auto = transformers.AutoModelForCausalLM
    auto.from_pretrained(full, quantization_config=options).save_pretrained(tmp_path / "4bit")
    tiny_tokenizer().save_pretrained(tmp_path / "4bit")

    def assert_near(model, judge):  # bitsandbytes computes in bfloat16 on some CPUs.
        expected = judge(TOKENS).logits
        assert (model(TOKENS).logits - expected).norm() < 0.03 * expected.norm()

    modules = ["q_proj", "embed_tokens", "lm_head"]
    judge = save_tiny_adapter(tmp_path / "tables", tmp_path / "4bit", target_modules=modules)
    model = load_model(named(tmp_path / "tables"), "cpu")
    assert model.lm_head.weight.shape == model.model.embed_tokens.weight.shape == (288, 64)
    assert_near(model, judge)
    judge = save_tiny_adapter(tmp_path / "layers", tmp_path / "4bit")
    assert not cli("merge", tmp_path / "layers", "--out", tmp_path / "merged").status
    assert_near(load_model(named(tmp_path / "merged"), "cpu"), judge)


@pytest.mark.parametrize("auto", ["AutoModelForCausalLM", "AutoModelForImageTextToText"])
def test_an_adapter_of_a_multimodal_base_or_of_its_text_model(auto, tmp_path):
    base = save_tiny_target(tmp_path / "base", "qwen3_5")
    judge = save_tiny_adapter(tmp_path / "adapter", base, auto=getattr(transformers, auto))
    assert_same(load_model(named(tmp_path / "adapter"), "cpu+cpu", depth=2), judge)


def test_the_tokenizer_and_the_template_are_the_adapters_where_it_has_them(adapter):
    def found():
        tokenizer = load_tokenizer(named(adapter))
        return len(tokenizer), tokenizer.chat_template, Served.of(named(adapter)).unmerged_in

    assert found() == (260, CHAT_TEMPLATE, EVERY)
    tokenizer = tiny_tokenizer(None)
    tokenizer.save_pretrained(adapter)
    assert found() == (260, CHAT_TEMPLATE, EVERY)
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(adapter)
    assert found() == (261, CHAT_TEMPLATE, [])
    (adapter / "tokenizer.json").unlink()
    (adapter / "chat_template.jinja").write_text("its own")
    assert found() == (260, "its own", [])


def test_a_base_that_has_moved_can_be_named(adapter, tiny_target):
    edit(adapter / "adapter_config.json", base_model_name_or_path="/gone/base")
    with pytest.raises(InputError, match=r"base model of the adapter .*/gone/base.*target\.base="):
        load_model_config(named(adapter))
    assert Served.of(named(adapter, base=str(tiny_target))).base == str(tiny_target)
    with pytest.raises(InputError, match="are for an adapter"):
        load_model_config(named(tiny_target, base=str(tiny_target)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"target_modules": ["q_proj"]}, r"left unread, such as .*down_proj"),
        ({"target_modules": ["q_proj", "down_proj", "v_proj"]}, r"lack 8 tensors.*v_proj"),
        ({"r": 8}, "cannot load the weights"),
        ({"peft_type": "PREFIX_TUNING", "num_virtual_tokens": 4}, "has num_virtual_tokens"),
    ],
)
def test_an_adapter_that_does_not_apply_whole_is_refused(changes, message, adapter):
    edit(adapter / "adapter_config.json", **changes)
    with pytest.raises(InputError, match=message):
        load_model(named(adapter), "cpu")


def test_added_tokens_whose_head_was_not_saved_are_refused(untied, tmp_path):
    save_tiny_adapter(tmp_path, untied, vocab_size=272)
    path = tmp_path / "adapter_model.safetensors"
    kept = {
        k: v.clone() for k, v in safetensors.torch.load_file(path).items() if "lm_head" not in k
    }
    safetensors.torch.save_file(kept, path)
    with pytest.raises(InputError, match="lacks the embedding or the head"):
        load_model(named(tmp_path), "cpu")


def test_a_folder_with_both_a_model_and_an_adapter_is_refused(adapter, tiny_target):
    shutil.copy(tiny_target / "config.json", adapter)  # Some trainers save this beside it.
    assert Served.of(named(adapter)).base == str(tiny_target)
    shutil.copy(tiny_target / "model.safetensors", adapter)
    with pytest.raises(InputError, match="both a whole model and an adapter"):
        load_model_config(named(adapter))


def test_the_printed_merge_can_be_repeated_and_replaces_nothing(
    tiny_target, tmp_path, cli, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    save_tiny_adapter(tmp_path / "my dora", tiny_target, use_dora=True)
    command = commands_for(
        Served.of(named(tmp_path / "my dora")), Drafting("drafter", "dflash", 7, False)
    )["vLLM"]
    merge, serve = map(shlex.split, command.split(" && "))
    assert [cli(*merge[1:], "--json").json["written"] for _ in range(2)] == [True, False]
    assert load_tokenizer(named(serve[2])).chat_template == CHAT_TEMPLATE
    edit(tmp_path / "my dora/adapter_config.json", lora_alpha=1)
    refused = cli(*merge[1:])
    assert refused.status == 2 and "holds something else" in refused.err
    assert "nothing to merge" in cli("merge", tiny_target, "--out", "other").err
