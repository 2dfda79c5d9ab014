"""The CUDA path with real numbers and no GPU, held against the CPU path.

FAKE_REAL=1 TRITON_INTERPRET=1 python -m tests.pretend.interpret CASE    on the pretend driver

Triton's interpreter runs the kernels that Inductor generates. torch's own CUDA kernels cannot be
interpreted, so their CPU twins work on the same memory. It prints each result's relative error.
"""

import copy
import ctypes
import os
import sys
from pathlib import Path

import orjson
import torch
import transformers
import triton.language as tl
from torch._inductor.fx_passes.joint_graph import UniformValueConstantFolder
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from asyncdflash.compile.kernels import Regions
from asyncdflash.compile.region import Shelf
from asyncdflash.compile.seal import Seal
from asyncdflash.compile.shapes import Shapes
from asyncdflash.data.batch import Batch
from asyncdflash.model.drafter.attention import GroupedAttention, Visibility
from asyncdflash.model.drafter.sparse_attention import SparseAttention
from asyncdflash.model.target.features import Target
from tests.model.drafter.parts import random_outputs, random_sample, replica_for, spec_for
from tests.targets import tiny_config

CPU, GPU = torch.device("cpu"), torch.device("cuda:0")
SHAPES = Shapes(512, 512, sparse=True, vocabulary_tile=2048)
SEAL = Seal()
REGIONS = Regions(SHAPES, Shelf(Path(os.environ["TORCHINDUCTOR_CACHE_DIR"]), SEAL))


def on_host(tensor):
    """A CPU tensor on the same memory."""
    storage = tensor.untyped_storage()
    if not tensor.is_cuda or not tensor.numel():
        return torch.empty_like(tensor, device=CPU) if tensor.is_cuda else tensor
    memory = (ctypes.c_byte * storage.nbytes()).from_address(storage.data_ptr())
    flat = torch.frombuffer(memory, dtype=tensor.dtype)
    return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


class CpuTwins(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        options = options or {}
        tensors = [x for x in tree_leaves((arguments, options)) if isinstance(x, torch.Tensor)]
        device = options.get("device") or next((x.device for x in tensors if x.is_cuda), CPU)
        only_describes = operator.is_view or torch.Tag.inplace_view in operator.tags
        if only_describes or operator.namespace == "inductor" or "record_stream" in operator.name():
            return operator(*arguments, **options)
        twins = {id(x): on_host(x) for x in tensors}
        originals = {id(twins[id(x)]): x for x in tensors}
        arguments, options = tree_map_only(
            torch.Tensor, lambda x: twins[id(x)], (arguments, options)
        )
        result = operator(*arguments, **options | ({"device": CPU} if "device" in options else {}))

        def placed(x):
            if id(x) in originals:
                return originals[id(x)]
            there = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)
            on_host(there).copy_(x)
            return there

        return tree_map_only(torch.Tensor, placed, result)


def with_twins(function):
    def call(*arguments, **options):
        with CpuTwins():
            return function(*arguments, **options)

    return call


def model_of(family, words=2500):
    config = tiny_config(family, vocab_size=words, num_attention_heads=2, num_key_value_heads=1)
    model = transformers.AutoModelForCausalLM.from_config(config)
    return model.eval().requires_grad_(False)


def drafter(objective="ce", words=2500, **changes):
    """A micro-batch's loss and gradients, at two sizes."""
    target = model_of("qwen3", words)
    spec, results = spec_for(target.config, **changes), []
    batches = [[random_sample(300, 20), random_sample(60, 9, seed=1)], [random_sample(40, 5)]]
    for sample in (sample for batch in batches for sample in batch):
        sample.tokens[:] %= words
    features = [random_outputs(spec, batch, objective != "ce") for batch in batches]
    for device, kernels in ((GPU, REGIONS.kernels), (CPU, None)):
        replica = replica_for(
            spec, target.to(device), bool(kernels), kernels, loss="dpace", name=objective
        )
        for batch, each in zip(batches, features, strict=True):
            replica.learn(batch, each)
        results.append({"loss": replica.loss, **replica.gradients})
    return results


def target(family):
    """The features of three conversations that share an opening."""
    model, rows = model_of(family), [random_sample(n, 1, seed=n).tokens for n in (200, 30, 70)]
    for row in rows:
        row[:10] = 7
    compiled, plain = Target(copy.deepcopy(model).to(GPU), [0, 2]), Target(model, [0, 2])
    assert not compiled.why_unpacked
    compiled.sparse = True
    REGIONS.compile_layers(compiled.layers)
    return [dict(enumerate(one.features(rows, SHAPES.pad))) for one in (compiled, plain)]


def half_attention():
    """Heads of 128 in 16 bits take other tile sizes. The interpreter has float16, but no bf16."""
    batch = Batch([random_sample(400, 17), random_sample(150, 6)], 16, SHAPES.pad)
    rows, tokens, slots = len(batch.slot_positions), SHAPES.pad(550), len(batch.stop)
    seen, results = Visibility(batch.first(None), batch.stop, 16, rows, tokens), []
    shapes = [(rows, 2), (rows, 1), (rows, 1), (tokens, 1), (tokens, 1), (slots, 2)]
    *inputs, upstream = (torch.randn(*shape, 128).half() for shape in shapes)
    for attention, kind in (
        (SparseAttention(seen, GPU, REGIONS.kernels.flex), (GPU, torch.float16)),
        (GroupedAttention(seen, CPU), (CPU, torch.float32)),
    ):
        tensors = [x.to(*kind).requires_grad_() for x in inputs]
        out = attention(*tensors)[:slots]
        results.append(dict(enumerate((out, *torch.autograd.grad(out, tensors, upstream.to(out))))))
    return results


CASES = {
    "dflash2": lambda: drafter(kind="dflash2", sliding_window=140, sliding_layers=[0]),
    "dflash": lambda: drafter(layers=3),
    "dspark": lambda: drafter("l1", kind="dspark", layers=1, causal=True),
    # Its transformer learns only where the true token is among the 8 likeliest, so words are few.
    "lilicorr": lambda: drafter("lk", 16, kind="lilicorr", layers=1, block_size=4),
    "qwen3": lambda: target("qwen3"),
    "gemma3": lambda: target("gemma3_text"),
    "hybrid": lambda: target("qwen3_5_text"),
    "experts": lambda: target("qwen3_moe"),
    "half-attention": half_attention,
}


def prepare_interpreter():
    """Returns the set that gets the name of each kernel that is run."""
    for name in ("rsqrt", "exp", "exp2", "log2"):  # the interpreter has no libdevice
        setattr(triton_helpers.libdevice, name, lambda x, name=name: getattr(tl, name)(x))
    triton_helpers.libdevice.tanh = lambda x: 2 / (1 + tl.exp(-2 * x)) - 1
    triton_helpers.libdevice.log1p = lambda x: tl.log(1 + x)
    triton_helpers.libdevice.isnan = lambda x: x != x
    for name in ("__init__", "run"):  # Inductor works its constants out on the device
        method = getattr(UniformValueConstantFolder, name)
        setattr(UniformValueConstantFolder, name, with_twins(method))
    Shelf.compile = _disable_current_modes()(Shelf.compile)  # Tracing has no data to work on.
    launched, launch = set(), CachingAutotuner.run

    def run(kernel, *arguments, **options):
        launched.add(kernel.fn.__name__)
        blocks = kernel.configs[0].kwargs
        # The interpreter's time goes by the block, and Inductor's kernels take any size of it.
        if "XBLOCK" in blocks and not blocks.keys() & {"YBLOCK", "RSPLIT_SIZE"}:
            blocks["XBLOCK"] = 4096 if "_poi_" in kernel.fn.__name__ else 128
        return launch(kernel, *arguments, **options)

    CachingAutotuner.run = run
    return launched


if __name__ == "__main__":
    launched = prepare_interpreter()
    torch.manual_seed(0)
    with SEAL.lifted(), sdpa_kernel(SDPBackend.MATH), CpuTwins():
        found, expected = CASES[sys.argv[1]]()
        errors = {
            str(name): ((found[name].cpu() - one).norm() / one.norm()).item()
            for name, one in expected.items()
        }
    print(orjson.dumps({"errors": errors, "kernels": sorted(launched)}).decode())
