from random import Random

import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from asyncdflash.config import GenerateConfig
from asyncdflash.errors import RunError
from asyncdflash.generate import batched, kv_cache
from asyncdflash.generate.batched import complete, plan_batches, probabilities
from tests.generate.plain import assert_greedy, tiny_model
from tests.targets import FAMILIES

STOP = list(range(4, 24))


def prompts_with(prefix, lengths=(9, 1, 14, 3, 3, 20, 6)):
    source = Random(1)
    return [prefix + [source.randrange(4, 260) for _ in range(length)] for length in lengths]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("prefix", [0, 11])
def test_batches_equal_plain_greedy_decoding(family, prefix, monkeypatch):
    monkeypatch.setattr(kv_cache, "SPARE_POSITIONS", 3)
    monkeypatch.setattr(batched, "PREFILL_TOKENS", 10)
    model, prompts = tiny_model(family), prompts_with(list(range(30, 30 + prefix)))
    answers = complete(model, prompts, STOP, GenerateConfig(max_new_tokens=12), [0] * 7)
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_greedy(model, prompt, answer, STOP, 12)
    assert len({len(p) + len(a) for p, a in zip(prompts, answers, strict=True)}) > 2


def test_no_token_is_computed_twice_or_in_vain():
    model, prompts, fed = tiny_model(), prompts_with(list(range(30, 41))), []
    with model.get_input_embeddings().register_forward_hook(
        lambda _, ids, __: fed.append(ids[0].numel())
    ):
        answers = complete(model, prompts, STOP, GenerateConfig(max_new_tokens=12), [0] * 7)
    assert sum(fed) == 11 + sum(
        len(p) - 11 + len(a) - 1 for p, a in zip(prompts, answers, strict=True)
    )


def test_the_head_takes_all_the_rows_as_one_matrix():
    model, fed = tiny_model(), []
    with model.get_output_embeddings().register_forward_pre_hook(lambda _, x: fed.append(x[0])):
        complete(
            model, prompts_with([], (9, 7, 8)), STOP, GenerateConfig(max_new_tokens=2), [0] * 3
        )
    assert len(fed[0]) == 3 and all(hidden.is_contiguous() for hidden in fed)


def test_a_sample_depends_on_its_own_seed_alone():
    model, prompts = tiny_model(), prompts_with([]) * 2
    options = GenerateConfig(max_new_tokens=8, temperature=1.0)
    before = torch.get_rng_state()
    together = complete(model, prompts, STOP, options, list(range(14)))
    assert together[:7] != together[7:]
    assert together[:4] == [complete(model, [prompts[i]], STOP, options, [i])[0] for i in range(4)]
    assert torch.equal(before, torch.get_rng_state())


def test_probabilities_equal_those_of_transformers():
    logits = expected = torch.randn(5, 50, generator=torch.Generator().manual_seed(0))
    for warper in TemperatureLogitsWarper(0.7), TopKLogitsWarper(12), TopPLogitsWarper(0.8):
        expected = warper(None, expected)
    ours = probabilities(logits, GenerateConfig(temperature=0.7, top_k=12, top_p=0.8))
    torch.testing.assert_close(ours.float(), expected.softmax(-1))


def test_batches_are_bounded_in_size_and_in_spread():
    options = GenerateConfig(max_new_tokens=100, batch_size=3)
    assert plan_batches([900, 7, 5, 6, 8, 50], options) == [[2, 3, 1], [4, 5], [0]]


@pytest.mark.parametrize("room", [2, 0])
def test_out_of_memory_halves_the_batch(room, caplog):
    def allocate(_, ids):
        if len(ids[0]) > room:
            raise torch.OutOfMemoryError

    model, prompts = tiny_model(), prompts_with([])
    arguments = model, prompts, STOP, GenerateConfig(max_new_tokens=4, temperature=1.0), [3] * 7
    expected = complete(*arguments)
    with model.get_input_embeddings().register_forward_pre_hook(allocate):
        if room:
            assert complete(*arguments) == expected
        else:
            with pytest.raises(RunError, match="out of memory on cpu with one prompt"):
                complete(*arguments)
    assert "halving the batch" in caplog.text


@pytest.mark.parametrize(
    ("line", "limit", "stat"),
    [
        ("0::/job/step", "job/memory.max", "anon 300\nfile 500"),
        ("4:memory:/job/step", "memory/job/memory.limit_in_bytes", "total_rss 300\ncache 500"),
    ],
)
def test_free_memory_is_within_a_containers_limit(tmp_path, monkeypatch, line, limit, stat):
    limit = tmp_path / "sys/fs/cgroup" / limit
    for path, text in [
        (tmp_path / "proc/self/cgroup", f"1:cpu:/\n{line}\n"),
        (limit, "1000\n"),
        (limit.with_name("memory.stat"), stat),
        (limit.parent / "step" / limit.name, "max\n"),
        (limit.parent / "step/memory.stat", stat),
    ]:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    monkeypatch.setattr(batched, "_PROC", tmp_path / "proc/self/cgroup")
    monkeypatch.setattr(batched, "_SYS", tmp_path / "sys/fs/cgroup")
    assert batched.free_memory(torch.device("cpu")) == 700
