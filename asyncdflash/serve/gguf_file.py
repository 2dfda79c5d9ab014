"""A drafter as a GGUF file for llama.cpp, with the tokenizer of the target's GGUF file."""

import glob
import logging
import os
import re
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType as ValueType
from numpy.typing import NDArray

from asyncdflash.config import CacheConfig, Config, TargetConfig, load_config
from asyncdflash.data.chat.template import ChatTemplate
from asyncdflash.data.store.prompts import load_prompts
from asyncdflash.data.store.tokenise import TokenStore, open_data
from asyncdflash.errors import InputError, RunError, first_line
from asyncdflash.files import as_name, expanded, replacing, require_ours
from asyncdflash.model.drafter.config_file import to_json
from asyncdflash.model.drafter.folder import Saved
from asyncdflash.model.target.families import LLAMA_CPP
from asyncdflash.model.target.pretrained import load_template, load_tokenizer
from asyncdflash.model.target.served import Served
from asyncdflash.outputs.folder import RunFolder, run_of
from asyncdflash.outputs.results import ExportResult
from asyncdflash.outputs.serving import Drafting, server_line
from asyncdflash.serve import gguf_layout
from asyncdflash.serve.export import opened
from asyncdflash.training.dataset import answers_as_data
from asyncdflash.training.holdout import read_kept
from asyncdflash_cache import Cache

log = logging.getLogger(__name__)

FORMAT = 1
# llama-quantize keeps our key, but moves the one before it to the end.
_OURS = re.compile(rb"GGUF.*general\.quantization_version.{16}asyncdflash\.format", re.DOTALL)
_TOKENS = "tokenizer.ggml.tokens"

_STEP = 64  # llama.cpp's fast kernels take only matrices whose rows fill their tiles


class TargetFile:
    """A target's GGUF file, opened for reading."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._reader = gguf.GGUFReader(path)
        except (OSError, ValueError, IndexError, KeyError) as error:
            raise InputError(
                f"--target-gguf: cannot read {path} ({first_line(error)}); name a whole GGUF "
                "file of the target, in f16 or a common quantisation"
            ) from None
        self._fields = self._reader.fields
        if _TOKENS not in self._fields or self.size("target_layers"):
            raise InputError(
                f"--target-gguf: {path} is not a target with a tokenizer. Name the file that "
                "llama-server gets as --model, which is the first if the model is split"
            )

    def size(self, key: str) -> Any:
        """The value of one of the architecture's keys, or 0 if the file lacks it."""
        field = self._fields.get(f"{self._fields['general.architecture'].contents()}.{key}")
        return field.contents() if field else 0

    def check_fits(self, drafter: Saved) -> None:
        """Refuse a file whose sizes or tokens are not those of the drafter's target."""
        spec, layers = drafter.spec, self.size("block_count") - self.size("nextn_predict_layers")
        pairs = {
            "width": (self.size("embedding_length"), spec.hidden_size),
            "number of layers": (layers, spec.target_depth or layers),
            "vocabulary size": (len(self._fields[_TOKENS].data), spec.vocab_size),
        }
        wrong = [f"its {what} is {a}, not {b}" for what, (a, b) in pairs.items() if a != b]
        if wrong := wrong or self._other_tokens(drafter):
            raise InputError(
                f"--target-gguf: {self.path} is not this drafter's target: {'; '.join(wrong[:3])}. "
                f"Name a GGUF file of {drafter.target or 'its own target'}"
            )

    def _other_tokens(self, drafter: Saved) -> list[str]:
        try:
            if not drafter.target:
                raise InputError("the drafter does not record its target")
            named = TargetConfig.model_validate({"model": drafter.target, **drafter.target_keys})
            ours = load_tokenizer(named).get_vocab()
        except InputError as error:
            log.warning("checking only the sizes of %s, and not its tokens: %s", self.path, error)
            return []
        tokens = self._fields[_TOKENS].contents()
        types = self._fields.get("tokenizer.ggml.token_type")
        # llama.cpp's converter normalises the spelling of added tokens, and of spaces in them.
        added = {
            *np.flatnonzero(np.array(types and types.contents()) == gguf.TokenType.USER_DEFINED)
        }
        return [
            f"its token {at} is {tokens[at]!r}, not {text!r}"
            for at, text in sorted((at, text) for text, at in ours.items())
            if at < len(tokens)
            and at not in added
            and tokens[at] not in (text, text.replace("▁", " "))
        ]

    def copy_tokenizer(self, writer: Any) -> None:
        """Give a `GGUFWriter` the tokenizer's keys, but for the mask token."""
        for key, field in self._fields.items():
            if key.startswith("tokenizer.") and key != gguf.Keys.Tokenizer.MASK_ID and field.data:
                writer.add_key_value(key, field.contents(), *field.types)

    def head_rows(self, tokens: NDArray[np.int64]) -> NDArray[np.float32]:
        """These tokens' rows [N, H] of the output head, which may be the embedding."""
        tensors = {tensor.name: tensor for tensor in self._reader.tensors}
        head = tensors.get("output.weight") or tensors.get("token_embd.weight")
        if (parts := self._fields.get("split.count")) and parts.contents() > 1:
            head = tensors.get("output.weight")  # If it is not here, it may be in another part.
        if head is None or "output.scale" in tensors:
            raise InputError(
                f"--draft-vocab needs the target's output head, which is not whole in {self.path}; "
                "name a single file of the target, in f16 or a common quantisation"
            )
        return gguf.quants.dequantize(np.array(head.data[tokens]), head.tensor_type)


def to_gguf(
    source: Path,
    out: Path,
    target_gguf: Path,
    step: int | None = None,
    quantize: bool = False,
    draft_vocab: int | None = None,
) -> ExportResult:
    """Write a drafter for llama.cpp, in f16 or else in Q8_0, to be served beside `target_gguf`."""
    source, out, target_gguf = map(expanded, (source, out, target_gguf))
    cure = f"{out} is not a drafter that we exported, so move it or pass another --out"
    require_ours({out: _is_ours}, cure)
    with opened(source, step) as (drafter, step, findings):
        tokens = covered = None
        target = TargetFile(target_gguf)
        target.check_fits(drafter)
        if draft_vocab is not None:
            run, size = run_of(source) or RunFolder(source), drafter.spec.vocab_size
            if draft_vocab % _STEP or not 0 < draft_vocab < size:
                raise InputError(
                    f"--draft-vocab must be a multiple of {_STEP} below {size}, not {draft_vocab}"
                )
            tokens = commonest(token_counts(run, drafter), draft_vocab)
            covered = coverage(run, tokens)
            findings.append(
                "The run held nothing out, so how much of new answers the draft vocabulary covers "
                "is not known."
                if covered is None
                else f"The draft vocabulary covers {covered:.1%} of the held-out answers."
            )
        write_gguf(drafter, target, out, quantize, tokens)
    if "base" in drafter.target_keys:
        findings.append("The target is an adapter: unless its file is merged, add --lora FILE.")
    spec = drafter.spec
    drafting = Drafting(str(out), spec.kind.name, spec.drafted, drafter.temperature > 0)
    serve = {LLAMA_CPP: server_line(LLAMA_CPP, Served(str(target_gguf)), drafting)}
    return ExportResult(
        drafter=str(out), step=step, findings=findings, serve=serve, coverage=covered
    )


def _is_ours(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(_OURS.match(file.read(256)))


def require_loadable(drafter: Saved) -> dict[str, Any]:
    """Refuse a drafter that llama.cpp cannot load, or else return its config as one table."""
    spec, config = drafter.spec, to_json(drafter.spec)
    config |= config["dflash_config"] | spec.rope
    if limits := gguf_layout.limits(config):
        raise InputError(
            f"llama.cpp cannot load this drafter: {'; '.join(limits)}. Serve it with vLLM or "
            "SGLang" + ", or train one with --set drafter.kind=dflash" * (spec.causal is not None)
        )
    return config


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
    spec, config = drafter.spec, require_loadable(drafter)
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
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with replacing(out) as partial, closing(writer):
            writer.write_header_to_file(partial)
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
    except OSError as error:
        raise RunError(
            f"cannot write {out} ({first_line(error)}); make room, or pass another --out"
        ) from None


def commonest(counts: NDArray[np.int64], size: int) -> NDArray[np.int64]:
    """The ascending ids of the `size` tokens with the highest counts.

    Ties go to the lower id, which a tokenizer gives to the token that is commoner in general.
    """
    return np.sort(np.argsort(-counts, kind="stable")[:size])


def token_counts(run: RunFolder, drafter: Saved) -> NDArray[np.int64]:
    """How often each token is in the run's trained answers."""
    if not run.begun:
        raise InputError(
            "--draft-vocab counts the tokens of a run's answers, so name the run's folder or the "
            "drafter's folder inside it"
        )
    config, target = load_config(run.config), {"model": drafter.target, **drafter.target_keys}
    config = config.changed(data={"images": run.record()["identity"].get("data.images")})
    template = load_template(config.changed(target=target))
    try:
        store = _data_of(run, config, template)
        trained = load_prompts(run.prompts)
        if trained is None:  # The first release kept no list, and held out its last conversations.
            end = store.counts.conversations - run.record()["identity"]["data.holdout"]
            indices = np.flatnonzero(store.conversation < end)
        else:
            indices = np.flatnonzero(np.isin(store.prompts, trained))
        if not len(indices):
            raise InputError("the data no longer has the run's answers")
    except InputError as error:
        raise InputError(
            f"--draft-vocab reads the run's data again, but {error}. Correct data.paths in "
            f"{run.config}, or export from the folder in which the run was started"
        ) from None
    counts = np.zeros(drafter.spec.vocab_size, np.int64)
    for index in indices.tolist():
        tokens, supervised = store[index]
        np.add.at(counts, tokens[supervised], 1)
    return counts


def coverage(run: RunFolder, tokens: NDArray[np.int64]) -> float | None:
    """The share of the target's answers to the held-out prompts that `tokens` can spell.

    The answers that chose the tokens would flatter them, so it is None if nothing was held out.
    """
    answers = read_kept(run.holdout).get("answers")
    return float(np.isin(np.concatenate(answers), tokens).mean()) if answers else None


def _data_of(run: RunFolder, config: Config, template: ChatTemplate) -> TokenStore:
    data, cache = config.data, config.cache
    if generated := run.answers.exists():
        data = answers_as_data(run.answers, data)
    else:
        paths = [_found(name, run) for name in data.paths]
        data = data.changed(paths=paths, weights={})
    if not (cache.dir and cache.folder.is_dir()):
        cache = CacheConfig()
    return open_data(data, template, Cache(cache.folder).tokens, generated)


def _found(name: str, run: RunFolder) -> str:
    """A relative path is from where the run was started, which is usually above its folder."""
    name = as_name(os.path.expanduser(name))
    for folder in (Path.cwd(), *run.path.absolute().parents):
        if (folder / name).exists() or glob.glob(name, root_dir=folder, recursive=True):
            return str(folder / name)
    return name
