"""The commands that serve a drafter beside its target, in vLLM, SGLang and llama.cpp."""

import json
import shlex
from pathlib import Path
from typing import Any, NamedTuple

from asyncdflash.errors import InputError
from asyncdflash.files import as_name, as_text
from asyncdflash.model.drafter.kinds import KINDS
from asyncdflash.model.drafter.spec import DrafterSpec
from asyncdflash.model.target.families import LLAMA_CPP, SGLANG, VLLM
from asyncdflash.model.target.served import Served
from asyncdflash.model.target.spec import splits_evenly
from asyncdflash.outputs.speedup import MTP, NGRAM, Bench

PROGRAMS = {VLLM: "vllm", SGLANG: "sglang", LLAMA_CPP: "llama-server"}
_VLLM_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # all that --max-lora-rank takes, from 8
# vLLM's least defaults on a GPU. With an adapter, a batch must hold every request's whole block.
_VLLM_BATCH, _VLLM_REQUESTS = 2048, 256
_VLLM_STATES = 128  # It must have room for a recurrent state for each request, or it refuses.
_CONVERT = "python convert_hf_to_gguf.py {} --outfile target.gguf"


class Drafting(NamedTuple):
    """What a server is told about a drafter, or about its own way of drafting."""

    folder: str  # or, for llama.cpp, the GGUF file
    kind: str  # a drafter's, or `NGRAM` or `MTP`, which have no folder
    tokens: int  # to draft in a round
    sampled: bool  # whether drafts are sampled, which pays if the target's tokens are
    heads: tuple[int, int] | None = None  # the drafter's, and those for its keys and values

    @property
    def method(self) -> str:
        """The kind's name on a server's command line."""
        return KINDS[self.kind].method if self.kind in KINDS else self.kind


def serving_commands(
    target: Served,
    drafter: str,
    spec: DrafterSpec,
    temperature: float = 0.0,
    measured: Bench | None = None,
) -> dict[str, str]:
    """Each server's command for a drafter of this shape, which will be served at `temperature`."""
    heads = spec.heads, spec.kv_heads
    drafting = Drafting(drafter, spec.kind.name, spec.drafted, temperature > 0, heads)
    return commands_for(target, drafting, measured)


def commands_for(target: Served, whole: Drafting, measured: Bench | None = None) -> dict[str, str]:
    """Each server's command, which first makes the files that it needs.

    A server that `bench` has `measured` gets the line that it measured, unless the run has moved.
    """
    target = target.settled()
    commands = {server: _command(server, target, whole) for server in PROGRAMS}
    if measured and measured.server in commands:
        tokens = min(measured.drafted_tokens or whole.tokens, whole.tokens)
        usual = _command(measured.server, target, whole._replace(tokens=tokens))
        in_place = str(Path(whole.folder).parent) in (line := measured.command or "")
        commands[measured.server] = line if line and in_place else usual
    return commands


def must_merge(server: str, target: Served) -> bool:
    """Whether the target is an adapter that this server would refuse or misread."""
    return bool(target.base) and (server not in target.unmerged_in or target.rank > _VLLM_RANKS[-1])


def misreading(server: str, target: Served, kind: str = "") -> str | None:
    """Why this server would run the target, or a drafter of this kind, wrongly on any line."""
    if server != SGLANG:
        return None
    if kind == "dspark" and target.family.startswith("gemma4"):
        return (
            "SGLang cannot run a DSpark beside Gemma 4, as it misreads the embedding and the head. "
            "Take another server, or train with drafter.kind=dflash2"
        )
    # An override reaches the drafter's config too, so it cannot name `text_config`.
    if target.untied and target.wrapped and not target.family.startswith("qwen3"):
        return (
            "SGLang would ignore the head of this target, since its config.json says that the head "
            "is tied. Take another server, or set every tie_word_embeddings there to false"
        )
    return None


def _command(server: str, target: Served, drafting: Drafting) -> str:
    if reason := misreading(server, target, drafting.kind):
        return f"# {reason}"
    if server != LLAMA_CPP and drafting.heads and not splits_evenly(*drafting.heads, target.cards):
        return (
            f"# {server} cannot split this drafter's heads over the target's {target.cards} cards. "
            f"Train with drafter.heads and drafter.kv_heads as multiples of {target.cards}"
        )
    steps, options = [], ""
    if must_merge(server, target):
        out = f"./{Path(target.model).name}-merged"
        keys = target.keys | ({"trust_remote_code": "true"} if target.trust_remote_code else {})
        settings = "".join(f" --set {quote(f'target.{k}={v}')}" for k, v in keys.items())
        steps.append(f"asyncdflash merge {quote(target.model)} --out {quote(out)}{settings}")
        steps += [_CONVERT.format(quote(out))] * (server == LLAMA_CPP)
        target = target.merged_into(out)
    if server == LLAMA_CPP:
        if target.base:
            base, options = _folder(target.base, target.base_revision), "--lora adapter.gguf"
            steps += [
                _CONVERT.format(base),
                f"python convert_lora_to_gguf.py {_folder(target.model, target.revision)} "
                f"--base {base} --outfile adapter.gguf",
            ]
        export = "--out drafter.gguf --target-gguf target.gguf"
        steps.append(f"asyncdflash export {quote(drafting.folder)} {export}")
        target, drafting = Served("target.gguf"), drafting._replace(folder="drafter.gguf")
    return " && ".join([*steps, server_line(server, target, drafting, options=options)])


def server_line(
    server: str, target: Served, drafting: Drafting | None, program: str = "", options: str = ""
) -> str:
    """The line that starts a server, with these `options` last. llama.cpp takes GGUF files."""
    if reason := misreading(server, target, drafting.kind if drafting else ""):
        raise InputError(reason)
    variables, words = _WORDS[server](target, drafting)
    line = " ".join(filter(None, [variables, quote(program or PROGRAMS[server]), *words, options]))
    name = {VLLM: "adapter", SGLANG: "base:adapter"}.get(server)
    return f'{line} # requests must ask for the model "{name}"' if target.base and name else line


def _vllm(target: Served, drafting: Drafting | None) -> tuple[str, list[str]]:
    words, limits = ["serve", _whole_model(target)], [_VLLM_STATES] * target.recurrent
    if drafting:
        speculation: dict[str, Any] = {"method": drafting.method}
        if drafting.folder:
            speculation["model"] = drafting.folder
        speculation["num_speculative_tokens"] = drafting.tokens
        if drafting.kind == NGRAM:
            speculation |= {"prompt_lookup_min": 2, "prompt_lookup_max": 4}
        elif drafting.sampled:
            speculation["draft_sample_method"] = "probabilistic"
        text = json.dumps(speculation, ensure_ascii=False, separators=(",", ":"))
        value = shlex.quote(text.encode(errors="backslashreplace").decode())
        words.append(f"--speculative-config {value}")
        if target.base and (requests := _VLLM_BATCH // (drafting.tokens + 1)) < _VLLM_REQUESTS:
            limits.append(requests)
    if target.cards > 1:
        words.append(f"--tensor-parallel-size {target.cards}")
    if limits:
        words.append(f"--max-num-seqs {min(limits)}")
    if target.base:
        rank = min(rank for rank in _VLLM_RANKS if rank >= target.rank)
        words.append(f"--enable-lora --max-lora-rank {rank} --lora-modules {_adapter(target)}")
    return "", words


def _sglang(target: Served, drafting: Drafting | None) -> tuple[str, list[str]]:
    variables, words = "", ["serve --model-path", _whole_model(target)]
    if drafting:
        algorithm = "NEXTN" if drafting.kind == MTP else drafting.method.upper()
        words.append(f"--speculative-algorithm {algorithm}")
        if drafting.folder:
            words.append(f"--speculative-draft-model-path {quote(drafting.folder)}")
        words.append(f"--speculative-num-draft-tokens {drafting.tokens + 1}")
        if drafting.kind == MTP:
            words.append(f"--speculative-num-steps {drafting.tokens} --speculative-eagle-topk 1")
        if drafting.kind == "dspark":  # Otherwise it insists on the config's block_size.
            words.append(f"--speculative-dspark-block-size {drafting.tokens}")
        if drafting.kind == "lilicorr" and drafting.sampled:
            variables = "SGLANG_ENABLE_LILICORR_SAMPLING=1"
    if target.untied:  # transformers and vLLM go by the weights, and SGLang by the config.
        words.append("""--json-model-override-args '{"tie_word_embeddings":false}'""")
    if target.cards > 1:
        words.append(f"--tp-size {target.cards}")
    if target.base:
        words.append(f"--enable-lora --lora-paths {_adapter(target)}")
    return variables, words


def _llama_cpp(target: Served, drafting: Drafting | None) -> tuple[str, list[str]]:
    words = [f"--model {quote(target.model)}"]
    if drafting and drafting.kind == NGRAM:  # It drafts no fewer tokens than it matches.
        words.append(f"--spec-type ngram-simple --spec-ngram-simple-size-m {drafting.tokens}")
        words.append(f"--spec-ngram-simple-size-n {min(3, drafting.tokens)}")
    elif drafting:
        if drafting.folder:
            words.append(f"--model-draft {quote(drafting.folder)}")
        words.append(f"--spec-type draft-{drafting.method} --spec-draft-n-max {drafting.tokens}")
        words += ["--spec-draft-sampling probabilistic"] * drafting.sampled
    return "", words


_WORDS = {VLLM: _vllm, SGLANG: _sglang, LLAMA_CPP: _llama_cpp}


def quote(text: str) -> str:
    """A shell word for this text. A name that is not UTF-8 can be typed only as $'caf\\xe9'."""
    if as_text(name := as_name(text)) == name:
        return shlex.quote(name)
    return "$'" + as_text(name.replace("\\", "\\\\").replace("'", "\\'")) + "'"


def _adapter(target: Served) -> str:
    return f"adapter={_folder(target.model, target.revision)}"


def _whole_model(target: Served) -> str:
    """The model that vLLM or SGLang loads, with the flags that the two have in common."""
    name, commit = target.model, target.revision
    if target.base:
        name, commit = target.base, target.base_revision
    revision = f" --revision {commit}" if commit else ""
    return f"{quote(name)}{revision}{' --trust-remote-code' * target.trust_remote_code}"


def _folder(name: str, commit: str | None) -> str:
    """A shell word for the folder of a model, which is downloaded if it is on the hub."""
    return f'"$(hf download {quote(name)} --revision {commit} --quiet)"' if commit else quote(name)
