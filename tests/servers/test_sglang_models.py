"""SGLang's model classes, loaded by the printed line, draft the blocks that we do."""

import pytest

from asyncdflash.model.target.families import SGLANG
from asyncdflash.model.target.served import Served
from asyncdflash.outputs.serving import Drafting, server_line
from tests.servers.cases import COMPARED, PROMPTS, Refused, split

pytestmark = pytest.mark.slow
TOKENS = PROMPTS[-1]
ANCHORS = [*range(1, len(TOKENS))]


def drafted(sglang, case, line):
    return sglang("draft", split(line)[1], TOKENS, case.features(TOKENS).tolist(), ANCHORS)


@pytest.mark.parametrize(("kind", "target", "drafter", "tokens"), COMPARED)
def test_its_blocks_are_ours(sglang, cases, kind, target, drafter, tokens):
    case = cases(kind, target, drafter, tokens)
    case.check([(TOKENS, ANCHORS)], drafted(sglang, case, case.line(SGLANG)))


@pytest.mark.parametrize(
    ("kind", "target"),
    [("dspark", "gemma with a head"), ("dflash", "untied"), ("dflash", "untied hybrid")],
)
def test_the_usual_line_would_be_wrong_for_these(sglang, cases, kind, target):
    case = cases(kind, target)
    drafting = Drafting(case.drafter, kind, case.tokens, sampled=False)
    usual = server_line(SGLANG, Served(case.target.model), drafting)
    assert drafted(sglang, case, usual) != case.blocks([(TOKENS, ANCHORS)])
    assert case.line(SGLANG) != usual


def test_a_dspark_cannot_use_the_tied_head_of_gemma(sglang, cases):
    case = cases("dspark", "gemma")
    drafting = Drafting(case.drafter, "dspark", case.tokens, sampled=False)
    with pytest.raises(Refused, match="has no attribute 'quant_method'"):
        drafted(sglang, case, server_line(SGLANG, Served(case.target.model), drafting))
    assert case.line(SGLANG).startswith("# SGLang cannot")
