"""The CUDA path's attention, checked on the CPU."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.attention.flex_attention as flex_module
import transformers
from hypothesis import given
from hypothesis import strategies as st

from asyncdflash.compile.kernels import Regions
from asyncdflash.compile.region import Shelf
from asyncdflash.compile.seal import Seal
from asyncdflash.compile.shapes import Shapes
from asyncdflash.data.batch import Batch
from asyncdflash.model.drafter import sparse_attention
from asyncdflash.model.drafter.attention import GroupedAttention, Visibility
from asyncdflash.model.drafter.layers import Kernels
from asyncdflash.model.drafter.sparse_attention import TILE, SparseAttention, sparse_mask
from asyncdflash.model.target import packing
from asyncdflash.model.target.features import Target
from tests.compile.tracing import without_kernels
from tests.model.drafter.parts import random_outputs, random_sample, replica_for
from tests.model.drafter.test_drafter import build
from tests.model.target.test_target import conversations
from tests.reference import features_of
from tests.targets import tiny_config

SHAPES = Shapes(512, 512, sparse=True, vocabulary_tile=100)


def visibility(samples, block_size, window, causal):
    batch = Batch(samples, block_size, SHAPES.pad)
    sizes = len(batch.slot_positions), SHAPES.pad(sum(len(one.context) for one in samples))
    return Visibility(batch.first(window), batch.stop, block_size, *sizes, causal)


def tiles_of(counts, indices):
    dense = np.zeros(indices.shape[2:], bool)
    for row, count in enumerate(counts[0, 0]):
        dense[row, indices[0, 0, row, :count]] = True
    return dense


@given(
    sizes=st.lists(st.tuples(st.integers(4, 900), st.integers(1, 24)), min_size=1, max_size=4),
    block_size=st.sampled_from([3, 10, 16, 48]),
    window=st.sampled_from([None, 130, 400]),
    causal=st.booleans(),
)
def test_the_tile_lists_agree_with_a_dense_mask(sizes, block_size, window, causal):
    samples = [random_sample(*size, seed=seed) for seed, size in enumerate(sizes)]
    seen = visibility(samples, block_size, window, causal)
    dense = np.zeros((seen.rows, seen.tokens + seen.rows), bool)
    row = start = 0
    for sample in samples:
        for anchor in sample.anchors:
            for k in range(block_size):
                oldest = max(0, anchor + k - window + 1) if window else 0
                dense[row + k, start + oldest : start + anchor] = True
                own = k + 1 if causal else block_size
                dense[row + k, seen.tokens + row : seen.tokens + row + own] = True
            row += block_size
        start += len(sample.context)

    first, stop, own_first, own_stop, *lists = sparse_mask(seen)
    key = np.arange(dense.shape[1])[:, None]
    by_function = (((key >= first) & (key < stop)) | ((key >= own_first) & (key < own_stop))).T
    assert (by_function[:row] == dense[:row]).all()
    assert by_function.any(1).all()
    tiled = by_function.reshape(seen.rows // TILE, TILE, -1, TILE)
    partial, full, partial_back, full_back = (tiles_of(*lists[i : i + 2]) for i in range(0, 8, 2))
    assert (full == tiled.all((1, 3))).all()
    assert not (tiled.any((1, 3)) & ~(partial | full)).any()
    assert not (partial & full).any()
    assert (partial_back == partial.T).all() and (full_back == full.T).all()
    if window is None:
        assert ((partial | full) == tiled.any((1, 3))).all()


@pytest.mark.parametrize("case", ["plain", "sliding", "causal where it slides", "yarn", "dflash2"])
def test_loss_and_gradients_equal_the_cpu_path_at_changing_shapes(case, monkeypatch, tmp_path):
    monkeypatch.setattr(flex_module, "_validate_device", lambda *_: None)
    without_kernels(monkeypatch)
    target, spec = build(case)
    seal = Seal()
    regions = Regions(SHAPES, Shelf(tmp_path, seal))
    kernels = Kernels(flex=regions.kernels.flex, whole_layer=regions.kernels.whole_layer)
    sparse = replica_for(spec, target, True, kernels, checkpointing=True)
    grouped = replica_for(spec, target)

    def learn(*sizes):
        samples = [random_sample(*size) for size in sizes]
        features = random_outputs(spec, samples)
        for replica in (sparse, grouped):
            replica.learn(samples, features)

    with seal.applied():
        with seal.lifted():
            learn((500, 64))
            regions.cover()
        learn((4, 1))
        learn((200, 9), (40, 30), (100, 5))

    # A DFlash's layers at each end are in pieces, and all others are compiled whole.
    expected = {"yarn": (1, 1), "dflash2": (0, 1)}.get(case, (1, 0))
    saved = [path.name.split("-")[0] for path in tmp_path.glob("graphs/*")]
    assert (saved.count("attend_to_context"), saved.count("whole_layer")) == expected
    assert sparse.loss.item() == pytest.approx(grouped.loss.item(), rel=1e-5)
    for name, expected in grouped.gradients.items():
        assert (sparse.gradients[name] - expected).norm() < 1e-4 * expected.norm(), name


@given(
    lengths=st.lists(st.integers(1, 400), min_size=1, max_size=4),
    opening=st.sampled_from([0, 5, 300]),
    window=st.sampled_from([None, 7, 130, 400]),
)
def test_the_targets_mask_lets_a_token_see_its_own_conversation_alone(lengths, opening, window):
    conversations = [np.repeat([0, 1 + i], [opening, length]) for i, length in enumerate(lengths)]
    row = packing.PackedRow(conversations)
    _, (positions,) = row.padded(SHAPES.pad(len(row.tokens)))
    first, stop, own_first, own_stop, *lists = packing.row_mask(positions, window)
    key = np.arange(len(positions))[:, None]
    by_function = (((key >= first) & (key < stop)) | ((key >= own_first) & (key < own_stop))).T

    for places in row.split(torch.arange(len(positions))):
        for index, place in enumerate(places.tolist()):
            seen = places[: index + 1][-(window or 0) :]
            assert np.flatnonzero(by_function[place]).tolist() == seen.tolist()
    assert by_function.any(1).all()
    tiled = by_function.reshape(len(key) // TILE, TILE, -1, TILE)
    partial, full = tiles_of(*lists[:2]), tiles_of(*lists[2:])
    assert not (full & ~tiled.all((1, 3))).any() and not (partial & full).any()
    assert not (tiled.any((1, 3)) & ~(partial | full)).any()


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text"])
def test_a_target_with_flex_attention_gives_its_own_hidden_states(family, monkeypatch, tmp_path):
    without_kernels(monkeypatch, "eager")
    model = transformers.AutoModelForCausalLM.from_config(tiny_config(family))
    rows = conversations()
    plain = copy.deepcopy(model).eval().requires_grad_(False)  # transformers leaves hooks on it
    expected = [features_of(plain, one, [0, 2]) for one in rows]
    target, seal = Target(model, [0, 2]), Seal()
    shelf = Shelf(tmp_path, seal)
    Regions(SHAPES, shelf).compile_layers(target.layers)
    target.sparse = True
    with seal.lifted():
        found = target.features(rows, SHAPES.pad)
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-3)
    assert shelf.compiled == {"qwen3": 1, "gemma3_text": 2}[family]  # one for each kind of layer


@pytest.mark.slow
def test_inductors_forward_kernel_which_reads_the_tile_lists_agrees(monkeypatch):
    seen = visibility([random_sample(400, 20), random_sample(90, 9)], 16, None, False)
    cpu, slots = torch.device("cpu"), len(seen.first)
    shapes = [(seen.rows, 4), *[(seen.rows, 2)] * 2, *[(seen.tokens, 2)] * 2]
    tensors = [torch.randn(*shape, 16) for shape in shapes]
    # The CPU's kernel cannot take the views that our own region makes, so they stay outside.
    monkeypatch.setattr(sparse_attention, "flex", torch.compile(sparse_attention.flex))
    out = SparseAttention(seen, cpu, Kernels().flex)(*tensors)
    torch.testing.assert_close(out[:slots], GroupedAttention(seen, cpu)(*tensors)[:slots])
