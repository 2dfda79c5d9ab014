"""Training's figure and `eval` sample alike, and as transformers does from the target's folder."""

import shutil

import numpy as np
import orjson
import pytest
import torch
import transformers

from asyncdflash.config import load_config
from asyncdflash.generate.recorded import Loaded
from asyncdflash.outputs.figures import pooled, replay
from asyncdflash.outputs.folder import as_trained
from asyncdflash.training import holdout
from tests.runs import Run, broken_at, chat, write_rows
from tests.targets import CHAT_TEMPLATE, save_letter_target, tiny_tokenizer

NEW = 30  # tokens of an answer, once data.max_length has cut it
QUICK = {"train.steps": 2, "workers.targets": ["cpu"], "workers.drafters": ["cpu"]}
QUICK |= {"data.holdout": 4, "generate.max_new_tokens": 8, "data.max_length": 28 + NEW}


def run_with(folder, generation, changes=None):
    target = save_letter_target(folder / "target")
    (target / "generation_config.json").write_bytes(orjson.dumps({"eos_token_id": 2} | generation))
    data = write_rows(folder / "data.jsonl", [chat(f"Tell {n}.") for n in range(10, 18)])
    return Run(target, data, folder / "run", QUICK | (changes or {}))


def kept_by(run):
    return orjson.loads((run.out / "holdout.json").read_bytes())


def evaluated(cli, run, drafter, folder):
    prompts = kept_by(run)["prompts"]
    rows = [chat(tiny_tokenizer().decode(one).split("\n")[1].split("<")[0]) for one in prompts]
    most = run.values["data.max_length"] - len(prompts[0])
    data = write_rows(folder / "held_out.jsonl", rows)
    return cli("eval", drafter, "--data", data, "--max-new-tokens", most, "--json").json


def test_the_targets_penalty_gives_transformers_answers_in_train_and_in_eval(cli, tmp_path):
    run = run_with(tmp_path, {"repetition_penalty": 1.5}).train()
    model = transformers.AutoModelForCausalLM.from_pretrained(run.target)
    prompts = torch.tensor(kept_by(run)["prompts"])

    def generated(**options):
        return model.generate(prompts, max_length=28 + NEW, **options)[
            :, prompts.shape[1] :
        ].tolist()

    theirs = generated()
    assert [ours[: len(theirs[0])] for ours in kept_by(run)["answers"]] == theirs
    assert theirs != generated(repetition_penalty=1.0)
    lookup = pooled([replay(*pair, 8) for pair in zip(prompts.tolist(), theirs, strict=True)])
    result = evaluated(cli, run, run.out, tmp_path)
    assert result["identical"] and result["lookup_acceptance_length"] == pytest.approx(lookup)
    assert run.summary["lookup_acceptance_length"] == pytest.approx(lookup, abs=1e-3)
    # The export is in bfloat16, which can turn one near tie among these 120 guesses.
    assert run.summary["acceptance_length"] == pytest.approx(result["acceptance_length"], abs=0.01)
    assert "(greedy, repetition_penalty 1.5," in (run.out / "drafter/README.md").read_text()


def test_every_figure_says_its_sampling_and_that_a_server_will_sample(cli, tmp_path):
    run = run_with(tmp_path, {"do_sample": True, "temperature": 0.6})
    for changes, how in ({}, "greedy"), ({"serve.temperature": 0.6}, "temperature 0.6"):
        one = run.but(changes, tmp_path / how)
        done = cli(*one.arguments)
        assert cli("report", one.out).status == 0
        card, page = ((one.out / name).read_text() for name in ("drafter/README.md", "report.html"))
        assert f"({how};" in done.out and f"({how}," in card and f"; {how}<" in page
        assert one.summary["sampling"] == {"temperature": changes.get("serve.temperature", 0)}
        for text in (done.err, card, page, " ".join(one.summary["findings"])):
            assert ("--set serve.temperature=0.6" in text) == (how == "greedy")


def test_sampled_tokens_have_the_chances_that_transformers_gives_them(tmp_path):
    generation = {"do_sample": True, "repetition_penalty": 1.3, "top_k": 6, "top_p": 0.8}
    run = run_with(tmp_path, generation, {"serve.temperature": 0.7})
    model = transformers.AutoModelForCausalLM.from_pretrained(run.target)
    prompt = tiny_tokenizer().encode("abc")
    torch.manual_seed(0)
    details = {"output_scores": True, "return_dict_in_generate": True}
    done = model.generate(torch.tensor([prompt]), temperature=0.7, max_new_tokens=20, **details)
    answer = done.sequences[0, len(prompt) :].tolist()
    theirs = torch.cat(done.scores).softmax(-1)[range(20), answer]
    bars = holdout.bars(Loaded(model), holdout.sampling(run.config), prompt, answer)
    ours = bars / np.random.RandomState(prompt + answer).rand(20)
    assert ours == pytest.approx(theirs.numpy(), abs=1e-4) and theirs.min() < 0.5


def test_eval_takes_the_filters_from_the_targets_folder(cli, tmp_path):
    run = run_with(tmp_path, {"top_k": 1}, {"serve.temperature": 50.0}).train()
    result = evaluated(cli, run, run.out, tmp_path)
    assert result["lookup_acceptance_length"] == pytest.approx(
        run.summary["lookup_acceptance_length"], abs=1e-3
    )


def test_what_the_run_set_reaches_eval_wherever_the_drafter_is(cli, tmp_path):
    changes = {"generate.repetition_penalty": 1.0, "generate.frequency_penalty": 0.3}
    run = run_with(tmp_path, {"repetition_penalty": 1.5}, changes | {"data.thinking": False})
    template = CHAT_TEMPLATE + "{% if enable_thinking is false %}think{% endif %}"
    tiny_tokenizer(template).save_pretrained(run.target)
    moved = shutil.copytree(run.train().out / "drafter", tmp_path / "moved")
    for drafter in (run.out, moved):
        result = evaluated(cli, run, drafter, tmp_path)
        for figure in ("acceptance_length", "lookup_acceptance_length"):
            assert result[figure] == pytest.approx(run.summary[figure], abs=1e-3)


def test_a_drafters_config_cannot_set_anything_but_the_sampling(cli, tmp_path, unbroken):

    path = shutil.copytree(unbroken.out / "drafter", tmp_path / "drafter") / "config.json"
    values = orjson.loads(path.read_bytes())
    settings = {"target": {"trust_remote_code": True}, "generate": {"python": "x", "top_k": 3}}
    values["asyncdflash"]["settings"] = settings
    path.write_bytes(orjson.dumps(values))
    config = as_trained(path.parent, load_config())
    assert (config.generate.top_k, config.generate.python) == (3, None)
    assert not config.target.trust_remote_code
    path.write_bytes(orjson.dumps(values).replace(b'"top_k":3', b'"top_k":-3'))
    done = cli("eval", path.parent, "--data", unbroken.data)
    assert done.status == 2 and "records a wrong generate.top_k" in done.err


def test_a_run_that_was_measured_with_no_penalty_goes_on_so_and_says_it(tmp_path):
    changes = {"train.checkpoint_every": 1, "data.regenerate": False}
    run = run_with(tmp_path, {}, changes)
    write_rows(run.data, [chat(f"Tell {n}.", "abc def") for n in range(10, 18)])
    whole = run.but({}, tmp_path / "whole").train()
    before = kept_by(broken_at(run, 2))
    del before["sampling"]  # as the releases wrote it
    (run.out / "holdout.json").write_bytes(orjson.dumps(before))
    (run.target / "generation_config.json").write_text('{"repetition_penalty": 1.5}')
    summary = run.train().summary
    assert kept_by(run) == before
    assert summary["lookup_acceptance_length"] == whole.summary["lookup_acceptance_length"]
    assert "keeps the sampling that the run began with" in " ".join(summary["findings"])
