"""`plan --gpus`: the cards, the hours and the disk, and the least change that would fit."""

import re
import shlex
import shutil
from types import SimpleNamespace

import psutil
import pytest
import torch
import transformers

from asyncdflash.config import load_config
from asyncdflash.plan.estimate import Estimator
from asyncdflash.plan.gpus import CARDS, Rental, card_of, gpu_rates
from asyncdflash.plan.planner import plan_machine
from asyncdflash.preview import workload
from benchmarks.shapes import hybrid_27b, qwen3_8b
from tests.runs import ROOT, chat, write_rows


@pytest.fixture(scope="module")
def target(tiny_target, tmp_path_factory):
    """Qwen3-8B's config with a byte tokenizer, and no weights."""
    folder = tmp_path_factory.mktemp("8b")
    shutil.copytree(tiny_target, folder, dirs_exist_ok=True)
    for path in folder.glob("*.safetensors"):
        path.unlink()
    qwen3_8b().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    rows = [{"prompt": f"{n} and so on" * 4} for n in range(20_000)]
    return write_rows(tmp_path_factory.mktemp("prompts") / "prompts.jsonl", rows)


@pytest.fixture
def plan(cli, target):
    return lambda words, *more: cli(
        "plan", "--target", target, *shlex.split(words), *more, "--json"
    )


@pytest.fixture(scope="module")
def priced(target, prompts):
    """The estimate for 20,000 answers of 500 tokens, whose data is read only once."""
    given = {"target.model": str(target), "data.paths": [str(prompts)]}
    given |= {"generate.max_new_tokens": 500}
    given |= {"train.vocabulary": "full", "train.first_block_size": 16}
    work = workload(Estimator(plan_machine(load_config(flags=given), Rental.parse("H100").gpus)))

    def price(gpus, *settings):
        rental = Rental.parse(gpus)
        plan = plan_machine(load_config(None, settings, given), rental.gpus)
        return Estimator(plan, rental).estimate(work)

    return price


def test_cards_are_priced_in_the_ratios_of_their_rates(priced):
    many, eight, one, older = map(priced, ("32xH100", "8xH100", "1xH100", "1xA100"))
    assert 6 < one.train_hours / eight.train_hours <= 8.1
    assert 2 < eight.train_hours / many.train_hours <= 4.1
    assert 2.5 < older.train_hours / one.train_hours < 3.3
    assert 6 < one.generate_hours / eight.generate_hours <= 8.1
    assert 1.6 < older.generate_hours / one.generate_hours < 3.2
    # A token takes 16 slots of 8.3 GFLOP and the target's 13: six epochs, at 435 TFLOP/s.
    assert one.train_hours == pytest.approx(6 * 20_000 * 500 * 146e9 / 435e12 / 3600, rel=0.15)
    # The target's 15.3 GB, and five checkpoints of 1.2 billion parameters.
    assert one.disk_gb == eight.disk_gb == pytest.approx(83, abs=1)


def test_the_interpreter_limits_transformers_and_a_single_process(priced, monkeypatch):
    slow, eight = (priced(gpus, "generate.engine=transformers") for gpus in ("H100", "8xH100"))
    assert 3 < slow.generate_hours / priced("H100").generate_hours < 8
    assert eight.generate_hours == pytest.approx(slow.generate_hours, rel=0.05)
    assert priced("H100", "generate.endpoint=http://127.0.0.1:1/v1").generate_hours is None
    monkeypatch.setattr("asyncdflash.plan.placement.FIXED_MS", 100)
    alone, chosen = priced("8xH100", "workers.processes=1"), priced("8xH100")
    assert alone.train_hours > 2 * chosen.train_hours
    assert "limited by the interpreter" in alone.basis and "by arithmetic" in slow.basis


def test_kept_features_cost_disk_and_save_time(priced):
    plain, kept = priced("H100"), priced("H100", "train.keep_features_gb=200")
    assert kept.disk_gb == pytest.approx(plain.disk_gb + 200, abs=0.1)
    assert 0.9 < kept.train_hours / plain.train_hours < 0.99


def test_gsm8k_with_its_own_answers(plan, shared_data):
    words = "--gpus 8xH100 --set data.limit=500 --set data.regenerate=false --data"
    done = plan(words, shared_data / "gsm8k_train.jsonl").json
    assert done["processes"] > 1 and len(done["devices"]) == 8 and done["steps"] > 0
    assert done["estimate"]["generate_hours"] == 0 < done["estimate"]["train_hours"]
    assert "estimate" in done["estimate"]["basis"] and done["key"] is None


def test_with_no_data_there_are_no_hours(cli, target):
    done = cli("plan", "--target", target, "--gpus", "H200")
    assert done.status == 0 and "training     not estimated" in done.out and "--data" in done.out


def test_the_foreseen_answers_are_those_that_a_run_then_writes(tiny_run, tmp_path):
    """A random target seldom stops, so its answers have the greatest length."""
    rows = [chat(f"ask {n}") for n in range(12)] + [chat("given", "an answer")] * 4
    run = tiny_run.but({"generate.max_new_tokens": 12, "train.steps": None, "train.epochs": 2})
    run.data = write_rows(tmp_path / "mixed.jsonl", rows)
    work = workload(Estimator(plan_machine(run.config)))
    steps = [line for line in run.train().lines if "loss" in line]
    assert (work.answers.count, work.steps.total) == (12, len(steps))
    tokens = sum(step["tokens"] for step in steps)
    assert 2 * work.store.lengths.sum() == pytest.approx(tokens, rel=0.05)


def test_each_turn_and_each_made_up_prompt_counts(tiny_run, tmp_path):
    run = tiny_run.but({"data.regenerate": True, "data.invent": 5, "generate.max_new_tokens": 8})
    run.data = write_rows(tmp_path / "turns.jsonl", [chat("a", "b", "c", "d")] * 3)
    assert workload(Estimator(plan_machine(run.config))).answers.count == 3 * 2 + 5


def cures(done):
    assert (done.status, done.out) == (2, ""), done.err
    return [line.strip() for line in done.err.partition("would fit:\n")[2].splitlines()]


def test_each_cure_fits_and_a_lesser_one_does_not(plan):
    smaller, more, larger = cures(plan("--gpus 1xL4"))
    assert (more, larger) == ("--gpus 3xL4", "--gpus 1xA100-40GB")
    assert [plan(f"--gpus L4 {cure}").status for cure in (smaller, more, larger)] == [0] * 3
    assert [plan(f"--gpus {gpus}").status for gpus in ("2xL4", "RTX-5090")] == [2, 2]
    assert "--set drafter.layers=4" in cures(plan("--gpus A100-40GB --set train.optimizer=adamw"))


def test_a_key_that_is_the_cause_is_named_in_place_of_a_smaller_drafter(plan):
    found = cures(plan("--gpus H100 --set train.micro_tokens=65536 --set target.dtype=bfloat16"))
    assert found[0] == "leave train.micro_tokens unset" and "--set" not in "".join(found)


def test_with_no_cure_at_hand_the_general_advice_stays(cli, tmp_path):
    config = hybrid_27b()
    config.intermediate_size *= 256
    config.save_pretrained(tmp_path)
    done = cli("plan", "--target", tmp_path, "--gpus", "8xB300")
    assert (done.status, "quantised checkpoint" in done.err) == (2, True), done.err


def moe_120b(folder, **changes):
    """gpt-oss-120b's sizes, which are this class's defaults. Its files take 61 GB."""
    quantisation = {"quant_method": "mxfp4"}
    transformers.GptOssConfig(quantization_config=quantisation, **changes).save_pretrained(folder)
    return folder


def targets_disk(done):
    return float(re.search(r"([\d.]+) GB for the target", done.json["estimate"]["basis"])[1])


def test_a_target_takes_its_stored_size_on_disk(cli, tmp_path):
    def disk(folder):
        return targets_disk(cli("plan", "--target", folder, "--gpus", "8xH200", "--json"))

    assert disk(moe_120b(tmp_path / "moe")) == pytest.approx(61, rel=0.05)
    config = qwen3_8b()
    layers, tables = 6.95e9 / 2**30, 1.245e9 / 2**30  # parameters
    groups = {"group_0": {"weights": {"num_bits": 4}}}
    for dtype, quantisation, size in [
        ("float32", None, 4 * (layers + tables)),
        ("bfloat16", {"quant_method": "fp8"}, layers + 2 * tables),
        ("bfloat16", {"quant_method": "compressed-tensors", "config_groups": groups}, 5.7),
    ]:
        config.dtype, config.quantization_config = dtype, quantisation or {}
        config.save_pretrained(tmp_path / "dense")
        assert disk(tmp_path / "dense") == pytest.approx(size, rel=0.05)


def test_trust_is_a_cure_where_it_keeps_weights_packed_and_trying_it_runs_no_code(cli, tmp_path):
    words = "plan", "--set", "target.engine=transformers", "--gpus", "1xH200", "--target"
    cure = "--set target.trust_remote_code=true"
    assert cures(cli(*words, moe_120b(tmp_path / "plain")))[0] == cure
    assert cli(*words, tmp_path / "plain", *cure.split()).status == 0
    assert cure not in cures(cli("plan", "--gpus", "1xL40S", "--target", tmp_path / "plain"))
    folder = moe_120b(tmp_path / "coded", auto_map={"AutoConfig": "own.Config"})
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert cure in cures(cli(*words, folder)) and not (tmp_path / "ran").exists()


def test_a_run_too_large_for_the_host_is_refused(plan, monkeypatch):
    monkeypatch.setattr("asyncdflash.plan.planner.visible_gpus", dict)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=16 * 2**30))
    done = plan("")
    assert "this machine has 16.0 GB" in done.err and cures(done) == ["--gpus 1xA100-40GB"]
    assert plan("--gpus 1xL40S").status == 0


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("A100", "1xA100"),
        ("8xa100-80gb", "8xA100"),
        ("4xA100-SXM4-40GB", "4xA100-40GB"),
        ("2 x rtx 4090", "2xRTX-4090"),
        ("4090", "1xRTX-4090"),
        ("16\xd7H100 SXM", "16xH100"),
        ("1xL4", "1xL4"),
    ],
)
def test_spellings_of_cards(text, meant):
    assert str(Rental.parse(text)) == meant


@pytest.mark.parametrize("text", ["", "8", "0xH100", "12xH100", "-1xH100", "8xH1000", "H100-40GB"])
def test_what_names_no_cards_is_refused(plan, text):
    done = plan("", f"--gpus={text}")
    assert (done.status, f"--gpus {text}:" in done.err) == (2, True)


def test_a_drivers_names_find_their_cards_and_the_manual_lists_them_all():
    names = {
        "NVIDIA H100 80GB HBM3": "H100",
        "NVIDIA H100 PCIe": "H100-PCIe",
        "NVIDIA A100-SXM4-40GB": "A100-40GB",
        "NVIDIA A100 80GB PCIe": "A100",
        "NVIDIA L40S": "L40S",
        "NVIDIA H20": "H20",
        "NVIDIA GeForce RTX 4090": "RTX-4090",
    }
    assert {name: card_of(name).name for name in names} == names
    for unknown in ("NVIDIA RTX A4000", "NVIDIA H100 80GB HBM3 MIG 3g.40gb"):
        assert "not in the table" in gpu_rates(unknown, torch.bfloat16).source
    listed = (ROOT / "docs/gpus.md").read_text().partition("The cards are")[2].partition(".")[0]
    assert {*listed.replace(",", "").split()} == {"and", *(card.name for card in CARDS)}
    assert all(card_of(card.name) == Rental.parse(card.name).card == card for card in CARDS)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_cpus_estimate_warns_that_it_is_poor_in_bfloat16(cli, tiny_target, chats, dtype):
    flags = ("--target", tiny_target, "--data", chats, "--set", f"target.dtype={dtype}", "--json")
    assert ("several times as long" in cli("plan", *flags).out) == (dtype == "bfloat16")
