"""Holding out by prompt, and the figures and findings that keep a drafter from being flattered."""

import random
import shutil

import numpy as np
import orjson
import pytest
from hypothesis import given
from hypothesis import strategies as st

from asyncdflash.config import load_config
from asyncdflash.data.chat.template import ChatTemplate
from asyncdflash.data.read.conversation import Conversation
from asyncdflash.data.read.counts import Counts
from asyncdflash.data.store.prompts import prompt_key
from asyncdflash.data.store.tokenise import prepare
from asyncdflash.outputs.figures import Answer, judge, loops
from asyncdflash.plan.recipe import recipe_for
from asyncdflash.training.dataset import split
from tests.runs import Run, broken_at, chat, write_rows
from tests.targets import SMOLLM2, save_letter_target, tiny_config, tiny_tokenizer

TEMPLATE = ChatTemplate(tiny_tokenizer())
SYSTEM = {"role": "system", "content": "Be brief."}
FORMS = ["ask {}", "ASK {}?", " Ask,\n {}! ", "\N{FULLWIDTH LATIN SMALL LETTER A}sk_{}"]
QUICK = {"train.steps": 2, "workers.targets": ["cpu"], "workers.drafters": ["cpu"]}


def conversation(number, form=0, turns=1):
    """Each of its answers names it, so that the tokens show which side it fell on."""
    texts = [FORMS[form].format(number), f"#{number}#", "And then?", "More."][: 2 * turns]
    return Conversation([SYSTEM, *chat(*texts)["messages"]], "test")


def sides(conversations, folder, holdout=None):
    """The numbers that are trained on, and the conversations that are measured."""
    values = {"train.step_tokens": 99, "train.anchors": 1, "train.epochs": 1}
    config = load_config(flags=values | {"data.holdout": holdout})
    dataset = split(
        recipe_for(config, tiny_config()),
        prepare(conversations, TEMPLATE, 256, folder, Counts()),
    )
    texts = [TEMPLATE.tokenizer.decode(dataset.store[i][0]) for i in range(len(dataset.store))]
    trained = [int(text.split("#")[1]) for text in texts[: dataset.trained]]
    return trained, [texts[index] for index in dataset.held_out]


@given(
    st.lists(st.tuples(*(st.integers(a, b) for a, b in [(0, 19), (0, 3), (1, 2)]))), st.randoms()
)
def test_copies_fall_on_one_side_in_any_order_and_given_twice(tmp_path_factory, copies, rng):
    folder = tmp_path_factory.getbasetemp()
    rows = [*((number, 0, 1) for number in range(20)), *copies]
    trained, measured = sides([conversation(*row) for row in rows], folder)
    held = {int(text.split("#")[1]) for text in measured}
    assert len(held) == len(measured) == 2
    assert trained == [number for number, _, _ in rows if number not in held]
    rng.shuffle(rows)
    assert sides([conversation(*row) for row in rows * 2], folder)[1] == measured


def test_the_held_out_prompts_come_from_all_of_the_data(tmp_path):
    _, measured = sides([conversation(number) for number in range(400)], tmp_path)
    assert {int(text.split("#")[1]) // 100 for text in measured} == {0, 1, 2, 3}


def test_a_prompt_that_is_most_of_the_data_is_trained_on(tmp_path):
    rows = [conversation(number) for number in range(12)]
    first = min(range(12), key=lambda number: prompt_key(rows[number]))
    assert first not in sides(rows, tmp_path)[0]
    assert sides(rows + [rows[first]] * 30, tmp_path)[0].count(first) == 31


def test_asking_for_more_than_there_are_prompts_holds_out_half(tmp_path, caplog):
    trained, measured = sides([conversation(number % 4) for number in range(12)], tmp_path, 8)
    assert (len(trained), len(measured)) == (6, 2)
    assert "only 4 prompts are distinct; holding out 2" in caplog.text


def test_data_counts_duplicates_among_answered_and_unanswered_rows(cli, tiny_target, tmp_path):
    rows = [chat("One?", "Yes."), chat("one", "No.", "Two?", "No."), chat(" ONE"), chat("Two?")]
    words = "data", write_rows(tmp_path / "data.jsonl", rows), "--target", tiny_target
    assert [cli(*words, "--json").json["duplicates"] for _ in range(2)] == [2, 2]
    assert "2 duplicates" in cli(*words).out


def test_a_store_that_other_code_wrote_is_made_again(cli, tiny_target, tmp_path, monkeypatch):
    rows = [chat("a", "Yes."), chat("b", ""), chat("A", "No.")]
    words = "data", write_rows(tmp_path / "data.jsonl", rows), "--target", tiny_target, "--json"
    with monkeypatch.context() as patch:
        patch.setattr("asyncdflash.data.store.tokenise._code_key", lambda: "other")
        cli(*words)
    done = cli(*words)
    assert (done.json["duplicates"], "tokenising" in done.err) == (1, True)


@pytest.fixture(scope="module")
def letters(tmp_path_factory):
    return save_letter_target(tmp_path_factory.mktemp("letters"))


@pytest.fixture(scope="module")
def measured(letters, tmp_path_factory):
    """A finished run on the target's own answers to 12 prompts, of which it holds out 8."""
    folder = tmp_path_factory.mktemp("measured")
    data = write_rows(folder / "data.jsonl", [chat(f"Tell {n * 37}.") for n in range(12)] * 2)
    changes = {"data.holdout": 8, "generate.max_new_tokens": 24, "data.max_length": 64}
    return Run(letters, data, folder / "run", QUICK | changes).train()


def test_the_figures_equal_those_of_eval_on_the_same_prompts(cli, measured, tmp_path):
    summary, stored = measured.summary, orjson.loads((measured.out / "holdout.json").read_bytes())
    texts = [TEMPLATE.tokenizer.decode(prompt) for prompt in stored["prompts"]]
    assert len(texts) == len(set(texts)) == 8
    rounds, lookups = [], []
    for text, prompt in zip(texts, stored["prompts"], strict=True):
        data = write_rows(tmp_path / "one.jsonl", [chat(text.split("\n")[1].split("<")[0])])
        words = "--data", data, "--max-new-tokens", 64 - len(prompt), "--json"
        result = cli("eval", measured.out, *words).json
        assert result["trained_prompts"] == 0
        rounds.append((result["tokens"] - 1, result["verifications"]))
        lookups.append((result["tokens"] - 1) / result["lookup_acceptance_length"])
    tokens, passes = np.array(rounds).T
    length = tokens.sum() / passes.sum()
    error = np.std(tokens - length * passes, ddof=1) / np.sqrt(8) / passes.mean()
    assert summary["acceptance_length"] == pytest.approx(length, abs=1e-3)
    assert summary["acceptance_error"] == pytest.approx(error, abs=1e-3)
    assert summary["lookup_acceptance_length"] == pytest.approx(
        tokens.sum() / sum(lookups), abs=1e-3
    )
    assert (
        summary["initial_acceptance_length"] == measured.events("initial")[0]["acceptance_length"]
    )
    assert not any("own" in one or "too few" in one for one in summary["findings"])


def test_the_figures_and_findings_reach_the_terminal_the_card_and_the_report(
    cli, measured, tmp_path
):
    run = measured.but(out=shutil.copytree(measured.out, tmp_path / "run"))
    assert cli("report", run.out).status == 0
    texts = [cli(*run.arguments).out, cli("export", run.out, "--out", tmp_path / "drafter").out]
    texts += [(run.out / name).read_text() for name in ("drafter/README.md", "report.html")]
    for text in texts:
        assert f"prompt lookup {run.summary['lookup_acceptance_length']:.2f}" in text
        assert "standard error" in text and "before the first step" in text
        assert "does not beat prompt lookup" in text


def test_eval_says_which_prompts_were_trained_on_where_it_can_know(cli, measured, tmp_path):
    words = "--data", measured.data, "--max-new-tokens", 2
    assert "8 of these 24 were trained on" in cli("eval", measured.out / "drafter", *words).out
    moved = shutil.copytree(measured.out / "drafter", tmp_path / "drafter")
    result = cli("eval", moved, *words, "--json").json
    assert result["trained_prompts"] is None
    assert "Only 12 of these 24 prompts are distinct" in " ".join(result["findings"])


def test_a_warm_start_that_gains_nothing_and_has_seen_the_prompts_says_so(
    measured, tmp_path, caplog
):
    changes = {"drafter.init": str(measured.out), "train.lr": 1e-9, "data.holdout": 10}
    summary = measured.but(changes, tmp_path / "warm").train().summary
    assert summary["initial_acceptance_length"] == summary["acceptance_length"]
    assert "The warm start gained nothing" in caplog.text
    assert "2 of the 10 held-out prompts were trained on" in " ".join(summary["findings"])
    assert "12 of 24 conversations repeat an earlier prompt" in caplog.text


def test_answers_that_the_target_did_not_write_are_noticed(tiny_run, measured, tmp_path):
    def noticed(run):
        return any("not the target's own" in one for one in run.train().summary["findings"])

    assert noticed(tiny_run.but(QUICK | {"data.holdout": 4, "data.max_length": 96}))
    assert not noticed(measured.but({"generate.temperature": 1.0}, tmp_path / "sampled"))


def test_answers_that_a_neighbouring_checkpoint_wrote_are_noticed(cli, tiny_run, tmp_path):
    tuned = shutil.copytree(tiny_run.target, tmp_path / "tuned")
    weights = tuned / "model.safetensors"
    content = bytearray(weights.read_bytes())
    content[-4] ^= 1
    weights.write_bytes(content)
    out, few = tmp_path / "answers.jsonl", "--set=generate.max_new_tokens=8"
    cli("generate", "--target", tiny_run.target, "--data", tiny_run.data, "--out", out, few)
    for target, foreign in (tiny_run.target, False), (tuned, True):
        changes = {"data.holdout": 2}
        run = tiny_run.but(QUICK | changes, tmp_path / f"run-{foreign}")
        run.target, run.data = target, out
        assert ("not the target's own" in str(run.train().summary["findings"])) == foreign


def test_a_resumed_run_keeps_the_figure_that_it_began_with(measured, tmp_path):
    run = broken_at(measured.but({"train.checkpoint_every": 1}, tmp_path / "run"), 2).train()
    assert run.events("resume") and len(run.events("initial")) == 1
    assert run.summary["initial_acceptance_length"] == measured.summary["initial_acceptance_length"]


def test_answers_that_loop_are_named_only_if_they_inflate_the_figure():
    rng = random.Random(0)
    plain = rng.choices(range(50), k=60)
    looping = plain[:20] + [1, 2, 3, 4, 5] * 8
    assert loops(looping) and not loops(plain) and not loops([1, 1])

    def findings(*pairs):
        return " ".join(judge([Answer(one, rounds, [1] * 60) for one, rounds in pairs]).findings)

    assert "1 of 2 repeat themselves, and the others give 2.00" in findings(
        (plain, [2] * 30), (looping, [6] * 10)
    )
    assert findings((plain, [2] * 30), (looping, [2] * 30)) == ""
    assert "every one repeats itself" in findings((looping, [6] * 10))
    assert "does not beat prompt lookup" in findings((plain, [1] * 60))


def test_repeated_prompts_are_too_few_to_tell(cli, letters, tmp_path):
    rows = [{"prompt": f"Tell me about harbour {number}."} for number in range(10)] * 3
    changes = QUICK | {"data.holdout": None, "generate.max_new_tokens": 8, "data.max_length": 64}
    run = Run(letters, write_rows(tmp_path / "data.jsonl", rows), tmp_path / "run", changes)
    assert "too few distinct prompts to tell" in cli(*run.arguments).err


@pytest.mark.slow
@pytest.mark.hub
def test_a_real_target_tells_its_own_answers_from_peoples(shared_data):
    from asyncdflash.config import GenerateConfig, TargetConfig
    from asyncdflash.generate.batched import complete
    from asyncdflash.generate.prompts import stop_tokens
    from asyncdflash.generate.recorded import Loaded, are_foreign
    from asyncdflash.model.target.pretrained import load_model, load_tokenizer

    target = TargetConfig(model=SMOLLM2)
    model, tokenizer = load_model(target, "cpu"), load_tokenizer(target)
    lines = (shared_data / "gsm8k_train.jsonl").read_bytes().splitlines()[:8]
    rows, template = list(map(orjson.loads, lines)), ChatTemplate(tokenizer)
    prompts = [template.prompt(chat(row["question"])["messages"]) for row in rows]
    answers = [tokenizer.encode(row["answer"]) for row in rows]
    assert are_foreign(Loaded(model), zip(prompts, answers, strict=True), 1.0)
    # Plain prose is about as likely to the target as its own samples at a temperature of 1.
    prose = orjson.loads((shared_data / "alpaca_layout_self_instruct.json").read_bytes())[:190:12]
    asked = (chat(f"{row['instruction']}\n\n{row['input']}".strip())["messages"] for row in prose)
    said = (tokenizer.encode(row["output"]) for row in prose)
    assert are_foreign(Loaded(model), zip(map(template.prompt, asked), said, strict=True), 0.0)
    for temperature, assumed in ((0.0, 0.0), (0.7, 0.0), (1.0, 1.0)):
        options = GenerateConfig(max_new_tokens=48, temperature=temperature)
        own = complete(
            model,
            prompts,
            stop_tokens(model.generation_config.eos_token_id, tokenizer),
            options,
            list(range(8)),
        )
        assert not are_foreign(Loaded(model), zip(prompts, own, strict=True), assumed)
