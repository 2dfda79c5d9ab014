import importlib
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from asyncdflash.compile import flags, graphs
from asyncdflash.compile.region import Region, Shelf
from asyncdflash.compile.seal import Seal, was_refused
from asyncdflash.compile.shapes import Shapes
from asyncdflash.runtime.crew import Crew
from tests.compile.tracing import without_kernels
from tests.faults import inject


@pytest.fixture
def seal():
    flags.patch()
    torch.compiler.reset()
    seal = Seal()
    with seal.applied():
        yield seal


@pytest.fixture
def shelf(seal, tmp_path, monkeypatch):
    without_kernels(monkeypatch)
    return Shelf(tmp_path, seal)


def stepped(x):
    """Like Inductor, it adds guards on a size that was marked dynamic."""
    return x * 2 if len(x) > 40 else x * 3 if len(x) % 8 else x * 4


def region(shelf):
    sizes = [{"rows": size} for size in range(4, 100, 4)]
    return Region(stepped, lambda *_: {0: "rows"}, lambda: sizes, shelf)


def test_cover_compiles_every_size_that_the_first_graph_does_not_take(seal, shelf):
    compiled = region(shelf)
    with seal.lifted():
        compiled(torch.ones(64, requires_grad=True))
    with pytest.raises(RuntimeError) as refusal:
        compiled(torch.ones(8, requires_grad=True))
    assert was_refused(refusal.value)

    with seal.lifted():
        compiled.cover()

    assert (shelf.compiled, len(shelf.used)) == (3, 3)
    for size in range(4, 100, 4):
        x = torch.ones(size, requires_grad=True)
        compiled(x).sum().backward()
        assert torch.equal(x.grad, stepped(torch.ones(size)))


def test_a_weight_that_has_a_gradient_does_not_stop_a_compile(seal, shelf):
    def weighted(x, weight):
        return stepped(x) * weight

    sizes = [{"rows": size} for size in range(4, 100, 4)]
    compiled = Region(weighted, lambda i, _: {} if i else {0: "rows"}, lambda: sizes, shelf)
    weight = torch.ones(1, requires_grad=True)
    weight.grad = torch.ones(1)
    with seal.lifted():
        compiled(torch.ones(64), weight)
        compiled.cover()  # Its backward pass gives the weight a gradient before the third graph.
    compiled(torch.ones(8), weight).sum().backward()
    assert (shelf.compiled, weight.grad.item()) == (3, 1 + 8 * 4)


def test_saved_graphs_serve_every_size_with_no_trace_and_no_search(seal, shelf, monkeypatch):
    first, second = region(shelf), Region(stepped, lambda *_: {0: "rows"}, pytest.fail, shelf)
    with seal.lifted():
        first(torch.ones(64))
        first.cover()
        monkeypatch.setattr(graphs, "trace", pytest.fail)
        second(torch.ones(64))
        second.cover()
    for size in range(4, 100, 4):
        assert torch.equal(second(torch.ones(size)), stepped(torch.ones(size)))


def test_a_saved_graph_serves_no_other_dtype_and_no_other_grad_mode(seal, shelf):
    compiled = region(shelf)
    with seal.lifted():
        compiled(torch.ones(64, requires_grad=True))
    with pytest.raises(RuntimeError, match="fail_on_recompile"):
        compiled(torch.ones(64, requires_grad=True, dtype=torch.float64))
    with torch.no_grad(), pytest.raises(RuntimeError, match="fail_on_recompile"):
        compiled(torch.ones(64, requires_grad=True))


def test_a_saved_graph_is_dropped_once_the_source_that_it_traced_has_changed(
    seal, shelf, tmp_path, monkeypatch
):
    monkeypatch.syspath_prepend(tmp_path)
    for factor in (2, 30):
        (tmp_path / "own_code.py").write_text(f"def scale(x):\n    return x * {factor}\n")
        monkeypatch.delitem(sys.modules, "own_code", raising=False)
        importlib.invalidate_caches()
        compiled = Region(importlib.import_module("own_code").scale, lambda *_: {}, list, shelf)
        with seal.lifted():
            assert compiled(torch.ones(2)).tolist() == [factor] * 2


def test_threads_that_share_a_function_never_lose_sight_of_its_graphs(seal, shelf):
    compiled = region(shelf)
    with seal.lifted():
        compiled(torch.ones(64))
        compiled.cover()

    def hammer(offset):
        sizes = [(8, 12, 64)[(i + offset) % 3] for i in range(1500)]
        return all(compiled(torch.ones(size))[0] == stepped(torch.ones(size))[0] for size in sizes)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as threads:
            assert all(threads.map(hammer, range(4)))
    finally:
        sys.setswitchinterval(interval)


def test_the_seal_still_holds_past_torchs_recompile_limit(seal):
    double = torch.compile(lambda x: x * 2, backend="eager")
    with seal.lifted():
        for size in range(2, 14):
            double(torch.ones(size))
    assert seal.compiles == 12
    with pytest.raises(RuntimeError) as refusal:
        double(torch.ones(99))
    assert was_refused(refusal.value)


def test_a_backward_that_was_left_to_compile_lazily_is_refused(seal):
    with (
        torch.compiler.set_stance("default"),
        torch._inductor.config.patch(force_disable_caches=True),
    ):
        seal._lifted = True
        out = torch.compile(lambda a, b: a @ b)(*torch.ones(2, 3, 3, requires_grad=True).unbind())
        seal._lifted = False
    with pytest.raises(RuntimeError) as refusal:
        out.sum().backward()
    assert was_refused(refusal.value)


def test_an_unforeseen_shape_drains_the_workers_and_compiles_alone(seal):
    busy, refused, running_at_compile = threading.Event(), threading.Event(), []

    def backend(graph, inputs):
        running_at_compile.append((threading.current_thread().name, busy.is_set()))
        return graph

    double = torch.compile(lambda x: x * 2, backend=backend)

    def neighbour():
        busy.set()
        assert refused.wait(60)
        torch.ones(2000, 2000).square()  # still at work when the other is refused
        busy.clear()

    def newcomer():
        if not refused.is_set():
            assert busy.wait(60)
        try:
            return double(torch.ones(3)).tolist()
        finally:
            refused.set()

    async def main():
        crew = Crew(["cpu"], ["cpu"], threads=1, cores=2, timeout_seconds=120, seal=seal)
        async with crew.running(), anyio.create_task_group() as tasks:
            tasks.start_soon(crew.call, crew.targets[0], "waiting", neighbour)
            return await crew.call(crew.drafters[0], "doubling", newcomer)

    assert anyio.run(main) == [2.0] * 3
    assert running_at_compile == [("drafter-0", False)]


def test_a_run_counts_a_compile_after_warmup_and_its_losses_stand(tiny_run, unbroken, monkeypatch):
    surprise = torch.compile(lambda x: x + 1, backend="eager")
    started = []

    def with_surprise(self, samples, outputs):
        if started:
            surprise(torch.ones(2))
        self.replica.learn(samples, outputs)

    monkeypatch.setattr("asyncdflash.training.optimiser.Shard.learn", with_surprise)
    inject("sum", 6, lambda *_: started.append(True), monkeypatch.setattr)
    run = tiny_run.but({"compile.enabled": True}).train()
    assert run.summary["compiles_after_warmup"] == 1
    assert run.losses == pytest.approx(unbroken.losses, rel=1e-5)


@given(st.integers(1, 200_000), st.integers(1, 200_000), st.booleans())
def test_every_padded_size_is_on_the_ladder(size, most, sparse):
    size, most = sorted((size, most))
    shapes = Shapes(most, most, sparse, 1)
    assert shapes.pad(size) in shapes.ladder(most)
    assert size <= shapes.pad(size) <= max(size * 1.016, size + (256 if sparse else 8))
    assert not sparse or shapes.pad(size) % 128 == 0


@pytest.mark.parametrize(
    "line",
    [
        "with torch.cuda._DeviceGuard(3):",
        "stream3 = get_raw_stream(3)",
        "aten.eye.default(8, device=device(type='cuda', index=3))",
        "buf0 = torch.empty(8, device='cuda:3')",
        "place = torch.device('cuda', 3)",
        "buf0 = some_new_allocator(8, device_index=3)",
    ],
)
def test_a_shared_graph_may_name_no_card(line):
    from asyncdflash.compile.graphs import require_no_index

    require_no_index(f"x = 1  # {line}\nkernel.run(x, stream=stream3)")
    with pytest.raises(RuntimeError, match="has left a GPU's index"):
        require_no_index("x = 1", f"x = 1\n{line}")
