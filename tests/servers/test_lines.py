"""Each line that we print, or start for `bench`, passes its server's own argument checks."""

import itertools
import subprocess

import orjson
import pytest
import transformers

from asyncdflash.config import load_config
from asyncdflash.model.drafter.config_file import to_json
from asyncdflash.model.drafter.kinds import KINDS
from asyncdflash.model.target.families import LLAMA_CPP, SGLANG, VLLM
from asyncdflash.model.target.served import Served
from asyncdflash.outputs.serving import Drafting, server_line
from asyncdflash.outputs.speedup import MTP, NGRAM
from asyncdflash.plan.gpus import Rental
from asyncdflash.plan.planner import plan_machine
from asyncdflash.serve.lines import thinking_option
from asyncdflash.serve.merge import merge
from asyncdflash.training import vllm_target
from benchmarks import shapes
from tests.runs import ROOT
from tests.runtime.test_cluster import free_port
from tests.servers.cases import Refused, split

pytestmark = pytest.mark.slow
LLAMA_SERVER = ROOT / ".tools/llama-server/bin/llama-server"
SMALL = {"name": "NVIDIA L4", "gb": 24, "sm": (8, 9)}
LARGE = {"name": "NVIDIA H100 80GB HBM3", "gb": 80, "sm": (9, 0)}
TARGETS = ["plain", "adapter", "hybrid", "hybrid adapter", "untied"]
# The block size, and any fewer tokens that `bench` may ask for.
LENGTHS = [(16, None), (8, None), (16, 1)]


@pytest.fixture(params=[VLLM, SGLANG])
def server(request):
    return request.param


@pytest.fixture
def checked(server, request):
    """What the server makes of a line, which must be the same on both cards."""
    call = request.getfixturevalue("vllm_line" if server == VLLM else "sglang")

    def check(line):
        variables, words = split(line)
        small, large = (call("check", words, variables, card) for card in (SMALL, LARGE))
        assert small == large
        return small

    return check


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_drafters_line(server, checked, cases, kind, target):
    for (size, tokens), (sampled, cards) in itertools.product(LENGTHS, [(False, 1), (True, 2)]):
        case = cases(kind, target, tokens=tokens, block_size=size)
        assert checked(case.line(server, sampled, cards)) == {
            "method": "dspark" if kind == "dspark" else "dflash",
            "tokens": case.tokens,
            # SGLang needs telling only for a LiLiCorr.
            "sampled": sampled and (server == VLLM or kind == "lilicorr"),
            "cards": cards,
            "adapters": [case.target.model] * target.endswith("adapter"),
        }


@pytest.mark.parametrize(
    ("method", "target"),
    [*itertools.product([None, NGRAM], TARGETS), (MTP, "hybrid"), (MTP, "hybrid adapter")],
)
def test_a_line_with_no_drafter_of_ours(server, checked, cases, method, target):
    config = cases("dflash", target).target
    for tokens, sampled, cards in (1, False, 1), (3, True, 2), (15, False, 1):
        drafting = method and Drafting("", method, tokens, sampled)
        found = checked(server_line(server, Served.of(config, span=cards), drafting))
        assert found["method"] == ("eagle" if (server, method) == (SGLANG, MTP) else method)
        assert (found["tokens"], found["cards"]) == (method and tokens, cards)
        assert found["adapters"] == [config.model] * target.endswith("adapter")


@pytest.mark.parametrize("thinking", [False, True])
def test_a_line_that_sets_the_thinking_switch(server, checked, cases, thinking):
    target, option = Served.of(cases("dflash").target), thinking_option(server, thinking)
    assert checked(server_line(server, target, None, options=option))["method"] is None


def test_a_merged_adapters_line(server, checked, cases, tmp_path):
    case = cases("dflash2", "untied adapter")
    merged = merge(load_config(flags={"target.model": case.target.model}), tmp_path / "merged")
    target = Served.of(case.target).merged_into(merged.model)
    found = checked(server_line(server, target, Drafting(case.drafter, "dflash2", 3, False)))
    assert (found["tokens"], found["adapters"]) == (3, [])


def large(name, folder):
    """The plan for a config-only folder of a large target, on eight H200s."""
    config = shapes.LARGE[name]()
    config.architectures = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__]
    config.dtype = "bfloat16"
    if settings := getattr(config, "quantization_config", None):
        config.quantization_config = settings | {"activation_scheme": "dynamic"}
    config.save_pretrained(folder)
    keys = {"target.model": str(folder), "target.engine": "vllm", "generate.python": "python"}
    return plan_machine(load_config(flags=keys), Rental.parse("8xH200").gpus)


@pytest.mark.parametrize("name", shapes.LARGE)
def test_a_large_targets_default_drafter_on_eight_cards(vllm_line, name, tmp_path):
    plan = large(name, tmp_path / "target")
    (drafter := tmp_path / "drafter").mkdir()
    (drafter / "config.json").write_bytes(orjson.dumps(to_json(plan.drafter)))
    drafting = Drafting(str(drafter), plan.drafter.kind.name, plan.drafter.drafted, False)
    variables, words = split(server_line(VLLM, Served.of(plan.config.target, span=8), drafting))
    assert vllm_line("check", words, variables, LARGE)["cards"] == 8


@pytest.mark.parametrize("name", shapes.LARGE)
def test_vllm_takes_our_options_for_features(vllm_line, name, tmp_path, monkeypatch):
    monkeypatch.setattr(vllm_target, "require_vllm", lambda plan: "python")
    plan = large(name, tmp_path)
    assert vllm_line("check_options", vllm_target.VllmTarget(plan, False).options(), LARGE) == {
        "layers": [*(index + 1 for index in plan.drafter.target_layers), plan.costs.target.layers],
        "cards": plan.placement.span,
        "cache": "bfloat16",
    }


def test_vllm_refuses_an_adapters_line_without_our_limit(vllm_line, cases):
    words = split(cases("dflash2", "adapter", block_size=16).line(VLLM))[1]
    del words[(at := words.index("--max-num-seqs")) : at + 2]
    for card in SMALL, LARGE:
        with pytest.raises(Refused, match="max_num_batched_tokens"):
            vllm_line("check", words, {}, card)


def test_sglang_refuses_a_short_dspark_without_our_flag(sglang, cases):
    words = split(cases("dspark", tokens=2).line(SGLANG))[1]
    del words[(at := words.index("--speculative-dspark-block-size")) : at + 2]
    with pytest.raises(Refused, match="must equal"):
        sglang("check", words, {}, SMALL)


@pytest.mark.skipif(not LLAMA_SERVER.exists(), reason="needs `make servers`")
def test_llama_cpp_gets_as_far_as_the_missing_model(cases, tmp_path):
    def loads(line):
        own = "--offline", "--host", "127.0.0.1", "--port", str(free_port())
        words = [LLAMA_SERVER, *split(line)[1], *own]
        ended = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, timeout=60)
        return "failed to load model" in ended.stderr

    target = Served("target.gguf")
    options = (thinking_option(LLAMA_CPP, thinking) for thinking in (None, False, True))
    lines = {server_line(LLAMA_CPP, target, None, options=option) for option in options}
    for sampled in False, True:
        for kind, name in itertools.product(KINDS, ["plain", "adapter"]):
            lines.add(cases(kind, name, block_size=16).line(LLAMA_CPP, sampled, cards=2))
        for method, tokens in itertools.product([NGRAM, MTP], [1, 3, 15]):
            lines.add(server_line(LLAMA_CPP, target, Drafting("", method, tokens, sampled)))
    assert [line for line in lines if not loads(line)] == []
    assert not loads(server_line(LLAMA_CPP, target, Drafting("", "unheard-of", 3, False)))
