"""The fields of a bundle's key: all that changes the compiled code, and nothing that does not."""

import hashlib
import importlib.metadata
import inspect
import os
import platform
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from asyncdflash.compile.shapes import Shapes
from asyncdflash.model.drafter.kinds import KINDS
from asyncdflash.model.drafter.spec import DrafterSpec

# The files whose code is traced, or that decide how it is. Each kind's own file counts too.
SOURCES = (
    "compile/graphs.py",
    "compile/internals.py",
    "compile/kernels.py",
    "compile/region.py",
    "compile/shapes.py",
    "model/drafter/backbone.py",
    "model/drafter/convolution.py",
    "model/drafter/distribution.py",
    "model/target/quantised.py",
    "model/drafter/layers.py",
    "model/drafter/loss.py",
    "model/target/packing.py",
    "model/target/recurrent.py",
    "model/drafter/sparse_attention.py",
    "model/target/features.py",
)
_DRAFTER = (
    *("layers", "block_size", "hidden_size", "vocab_size", "heads", "kv_heads", "head_dim"),
    *("mlp_size", "norm_eps", "logit_multiplier", "logit_cap"),
)
# What fine-tunes of one model differ in, and what reaches a layer only as tensors.
_NOT_CODE = re.compile(
    r"_.*|.*_token_id|.*version|.*dropout|(torch_)?dtype|architectures|use_cache|vocab_size"
    r"|initializer_range|max_position_embeddings|tie_word_embeddings|id2label|label2id|output_.*"
    r"|return_dict|problem_type|rope_theta"
)
_SETTING = re.compile(r"(TORCHINDUCTOR|TORCHDYNAMO|TRITON)_.*|ATEN_CPU_CAPABILITY")
# NVIDIA's Triton server, and Kubernetes for a service of that name, use the same prefix.
_NOT_SETTING = re.compile(
    r".*_(DIR|PATH|HOME|COMPILE_THREADS|VERBOSE|(REDIS|SERVICE|PORT)(_.*)?|URL|HOST|KEY|TOKEN"
    r"|SECRET|PASSWORD)"
)
# Kernels are built for the native CPU, so any extension that a compiler can emit counts.
_EXTENSION = re.compile(
    r"(avx|amx|sse|ssse|fma|bmi|f16c|popcnt|movbe|abm|adx|gfni|apx|asimd|sve|sme|bf16|i8mm|fphp"
    r"|atomics|lrcpc|vsx|vx).*"
)


def machine_fields(devices: Sequence[str], threads: int) -> dict[str, str]:
    """The fields that describe the software, our source and the hardware."""
    package = Path(__file__).parents[1]
    files = [
        *(package / name for name in SOURCES),
        *map(Path, map(inspect.getfile, KINDS.values())),
    ]
    source = hashlib.sha256(b"".join(file.read_bytes() for file in files))
    fields = {
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "transformers": _version("transformers"),
        "libc": " ".join(platform.libc_ver()),
        "system": f"{platform.system()} {platform.machine()}",
        "source": source.hexdigest()[:16],
        "matmul precision": torch.get_float32_matmul_precision(),
        "deterministic": str(torch.are_deterministic_algorithms_enabled()),
    }
    for name, value in os.environ.items():
        if _SETTING.fullmatch(name) and not _NOT_SETTING.fullmatch(name):
            # A bundle's fields are published with it, so only a switch or a size is spelled out.
            plain = value.isdigit() and len(value) < 5
            fields[name] = value if plain else hashlib.sha256(os.fsencode(value)).hexdigest()[:8]
    if "cpu" in devices:
        fields |= {"instruction set": instruction_set(), "threads": str(threads)}
    if set(devices) - {"cpu"}:
        fields |= {"cuda": str(torch.version.cuda), "triton": _version("triton")}
    return fields


def gpu_kind(device: str | torch.device) -> str:
    """What makes two GPUs take the same compiled code. A MIG slice has fewer multiprocessors."""
    gpu = torch.cuda.get_device_properties(device)
    return f"{gpu.name} (sm_{gpu.major}{gpu.minor}, {gpu.multi_processor_count} SMs)"


def _kinds(devices: Sequence[str]) -> str:
    return ", ".join(sorted({name if name == "cpu" else gpu_kind(name) for name in devices}))


def drafter_fields(
    spec: DrafterSpec, shapes: Shapes, dtype: torch.dtype, devices: Sequence[str]
) -> dict[str, str]:
    """The fields that describe the drafter's compiled code."""
    sizes = {name: getattr(spec, name) for name in _DRAFTER} | {"kind": spec.kind.name}
    sizes |= {k: v for k, v in vars(spec.kind).items() if k not in spec.kind.eager_fields}
    return {
        **{f"drafter.{name}": str(size) for name, size in sizes.items()},
        **{f"shapes.{name}": str(value) for name, value in vars(shapes).items()},
        "drafter.devices": _kinds(devices),
        "dtype": str(dtype).removeprefix("torch."),
    }


def target_fields(model_config: Any, depth: int, devices: Sequence[str]) -> dict[str, str]:
    """The fields that describe a target whose first `depth` layers are compiled."""
    text = model_config.get_text_config()
    # Keys that the model's class does not know are notes left by training tools.
    known = {"model_type", *getattr(text, "__dataclass_fields__", text.to_dict())}
    values = {k: v for k, v in text.to_dict().items() if k in known and not _NOT_CODE.fullmatch(k)}
    values |= {"compiled_layers": depth, "devices": _kinds(devices)}
    if "linear_attention" in (values.get("layer_types") or ()):  # Warmup builds its kernels too.
        values["flash-linear-attention"] = _version("fla-core")
    return {f"target.{key}": str(value) for key, value in values.items()}


def instruction_set() -> str:
    """The CPU's extensions that a compiled kernel may use."""
    listed: list[str] = []
    with suppress(OSError):
        line = re.search(
            r"^(flags|features)\s*:(.*)$", Path("/proc/cpuinfo").read_text(), re.I | re.M
        )
        listed = sorted(filter(_EXTENSION.fullmatch, line[2].split())) if line else []
    return " ".join([torch.backends.cpu.get_cpu_capability(), *(listed or [platform.processor()])])


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "none"
