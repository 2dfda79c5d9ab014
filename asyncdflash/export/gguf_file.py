"""A drafter as a GGUF file for llama.cpp, with the tokenizer of the target's GGUF file."""

import logging
import re
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType as ValueType
from numpy.typing import NDArray

from asyncdflash.base import ownership
from asyncdflash.base.errors import InputError, RunError, first_line
from asyncdflash.base.files import PARTIAL, sync
from asyncdflash.export import gguf_layout
from asyncdflash.export.gguf_target import TargetFile
from asyncdflash.model.drafter.description import to_json
from asyncdflash.model.drafter.folder import Saved

FORMAT = 1
# llama-quantize keeps our key, but moves the one before it to the end.
_OURS = re.compile(rb"GGUF.*general\.quantization_version.{16}asyncdflash\.format", re.DOTALL)

log = logging.getLogger(__name__)


def require_free(out: Path) -> None:
    """Refuse to replace anything but a GGUF file that we wrote."""

    def is_ours(path: Path) -> bool:
        with path.open("rb") as file:
            return bool(_OURS.match(file.read(256)))

    cure = f"{out} is not a drafter that we exported, so move it or pass another --out"
    ownership.require_ours({out: is_ours}, cure)


def write_gguf(
    drafter: Saved,
    target: TargetFile,
    out: Path,
    quantize: bool = False,
    vocabulary: NDArray[np.int64] | None = None,
) -> None:
    """Write the drafter in f16, or else in Q8_0.

    With a `vocabulary`, it gets those tokens' rows of the target's head, and drafts no others.
    """
    spec, config = drafter.spec, to_json(drafter.spec)
    config |= config["dflash_config"] | spec.rope
    if limits := gguf_layout.limits(config):
        raise InputError(
            f"llama.cpp cannot load this drafter: {'; '.join(limits)}. Serve it with vLLM or "
            "SGLang, or train one with --set drafter.kind=dflash"
        )
    matrices, rest = (
        {name: tensor.float().numpy() for name, tensor in tensors.items()}
        for tensors in gguf_layout.matrices_and_rest(config, drafter.weights)
    )
    if vocabulary is not None:
        matrices["output.weight"], rest["d2t"] = target.head_rows(vocabulary), vocabulary
        if "markov_w2.weight" in matrices:
            matrices["markov_w2.weight"] = matrices["markov_w2.weight"][vocabulary]

    writer = gguf.GGUFWriter(None, gguf_layout.ARCHITECTURE)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_uint32("asyncdflash.format", FORMAT)
    writer.add_type(gguf.GGUFType.MODEL)
    writer.add_name(f"{spec.kind.title} drafter")
    writer.add_file_type(gguf.LlamaFileType["MOSTLY_Q8_0" if quantize else "MOSTLY_F16"])
    for key, value in gguf_layout.keys(config, drafter.weights).items():
        kind = ValueType.UINT32 if type(value) is int else ValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    if target.size("rope.dimension_sections"):  # The drafter follows M-RoPE's time axis.
        writer.add_rope_dimension_sections([spec.head_dim // 2, 0, 0, 0])
    target.copy_tokenizer(writer)
    writer.add_mask_token_id(spec.mask_token_id)
    _add_matrices(writer, matrices, Type.Q8_0 if quantize else Type.F16)
    for name, array in rest.items():
        writer.add_tensor(name, array)
    writer.add_size_label(gguf.size_label(*writer.get_total_parameter_count()))
    _save(writer, out)


def _add_matrices(writer: Any, matrices: Mapping[str, NDArray[Any]], wanted: Type) -> None:
    block = gguf.GGML_QUANT_SIZES[wanted][0]
    if uneven := [name for name, array in matrices.items() if array.shape[1] % block]:
        log.warning("%s stay in f16, since Q8_0 needs rows in %ds", ", ".join(uneven), block)
    for name, array in matrices.items():
        kind = Type.F16 if name in uneven else wanted
        writer.add_tensor(name, gguf.quants.quantize(array, kind), raw_dtype=kind)


def _save(writer: Any, out: Path) -> None:
    partial = out.with_name(f".{out.name}{PARTIAL}")  # The next export replaces what a kill leaves.
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        partial.unlink(missing_ok=True)
        with closing(writer):
            writer.write_header_to_file(partial)
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        sync(partial)
        partial.replace(out)
    except OSError as error:
        raise RunError(
            f"cannot write {out} ({first_line(error)}); make room, or pass another --out"
        ) from None
    finally:
        with suppress(OSError):
            partial.unlink()
