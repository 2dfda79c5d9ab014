"""Blocks that grow during a run, and Muon on a few rows at a time."""

import pytest
import torch

from asyncdflash.errors import InputError
from asyncdflash.plan.planner import make_plan
from asyncdflash.training.optimiser import muon
from tests.runs import broken_at
from tests.training.test_training import COMPILED, train_counting_compiles

GROWING = {"train.first_block_size": 3}


@pytest.mark.parametrize(
    "method",
    [{}, {"drafter.kind": "dspark", "train.objective": "kl"}, {"drafter.kind": "dflash"}],
    ids=str,
)
def test_a_short_block_gives_the_step_of_a_drafter_with_that_block(tiny_run, tmp_path, method):
    run = tiny_run.but(method | {"train.loss": "decay", "train.gamma": 2.0})
    growing = run.but(GROWING).train()
    short, whole = (
        run.but(
            {"drafter.block_size": size, "train.first_block_size": size}, tmp_path / str(size)
        ).train()
        for size in (3, 8)
    )
    steps = [[line for line in one.lines if "loss" in line] for one in (growing, short, whole)]
    for key in ("loss", "grad_norm", "slots"):
        assert steps[0][0][key] == pytest.approx(steps[1][0][key], rel=1e-5)
    assert steps[0][3]["slots"] in range(steps[1][3]["slots"] + 1, steps[2][3]["slots"])
    assert steps[0][-1]["slots"] == steps[2][-1]["slots"]


def test_blocks_grow_evenly_and_the_last_fifth_of_the_steps_has_them_whole(tiny_run):
    recipe = make_plan(tiny_run.but(GROWING).config).config
    sizes = [8 - recipe.schedule(100).missing_slots(step) for step in range(1, 101)]
    assert [sizes[step - 1] for step in (1, 17, 49, 81, 100)] == [3, 4, 6, 8, 8]
    for after in (0, 40, 90):
        mean = sum(sizes[after:]) / len(sizes[after:])
        assert recipe.schedule(100).mean_block_size(after) == pytest.approx(mean, abs=0.05)
    assert recipe.schedule(1).missing_slots(1) == 0
    assert recipe.changed(train={"first_block_size": 8}).schedule(100).missing_slots(1) == 0


def test_they_compile_nothing_after_warmup_and_resume_to_the_same_bytes(tiny_run, tmp_path):
    run = tiny_run.but(GROWING | {"train.checkpoint_every": 2})
    compiled = run.but(COMPILED, tmp_path / "compiled")
    assert train_counting_compiles(compiled) == 0
    assert compiled.losses == pytest.approx(run.but({}, tmp_path / "eager").train().losses, 1e-5)

    run = run.but({"train.optimizer": "muon", "train.muon_rows": 8})
    whole, other = (
        run.but({"train.muon_rows": rows}, tmp_path / str(rows)).train() for rows in (8, None)
    )
    assert broken_at(run, 3).train().result == whole.result
    assert whole.losses[0] == other.losses[0] and whole.losses[1] != other.losses[1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("columns", [6, 48])
def test_muon_on_a_few_rows_is_torchs_muon_on_each_group_of_them(dtype, columns):
    torch.manual_seed(0)
    weight, momentum = torch.zeros(2, 20, columns)
    parts = [torch.nn.Parameter(part.clone()) for part in weight.split(8)]
    theirs = torch.optim.Muon(parts, 0.1, 0.0, momentum=0.85, adjust_lr_fn="match_rms_adamw")
    for gradient in torch.randn(3, 20, columns):
        muon(weight, gradient.clone(), momentum, 0.1, dtype, 8)
        for part, own in zip(parts, gradient.split(8), strict=True):
            part.grad = own.clone()
        theirs.step()
    assert (weight - torch.cat(parts)).norm() < 0.04 * weight.norm()  # torch's rounds to bf16


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train.first_block_size": 9}, "first_block_size is 9; lower it to the block size, 8"),
        (GROWING | {"drafter.kind": "lilicorr"}, "block cannot grow; unset train.first_block_size"),
        ({"train.muon_rows": 8}, 'muon_rows needs train.optimizer = "muon"'),
    ],
)
def test_a_saving_that_cannot_apply_is_refused(tiny_run, changes, message):
    with pytest.raises(InputError, match=message):
        make_plan(tiny_run.but(changes).config)
