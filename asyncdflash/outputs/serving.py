"""The commands that serve a drafter beside its target, in vLLM, SGLang and llama.cpp."""

import json
import shlex
from pathlib import Path
from typing import Any, NamedTuple

from asyncdflash.files import as_name, as_text
from asyncdflash.model.drafter.kinds import KINDS
from asyncdflash.model.drafter.spec import DrafterSpec
from asyncdflash.model.target.families import LLAMA_CPP, SGLANG, VLLM
from asyncdflash.model.target.served import Served
from asyncdflash.outputs.speedup import Bench

_VLLM_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # all that --max-lora-rank takes, from 8
# vLLM's least defaults on a GPU. With an adapter, a batch must hold every request's whole block.
_VLLM_BATCH, _VLLM_REQUESTS = 2048, 256
_VLLM_STATES = 128  # It must have room for a recurrent state for each request, or it refuses.
_ASK = ' # requests must ask for the model "{}"'


class Drafting(NamedTuple):
    """What a server is told about a drafter."""

    folder: str
    kind: str
    tokens: int  # to draft in a round
    sampled: bool  # whether drafts are sampled, which pays if the target's tokens are

    @property
    def method(self) -> str:
        """The kind's name on a server's command line."""
        return KINDS[self.kind].method


def serving_commands(
    target: Served,
    drafter: str,
    spec: DrafterSpec,
    temperature: float = 0.0,
    measured: Bench | None = None,
) -> dict[str, str]:
    """Each server's command for a drafter of this shape, which will be served at `temperature`."""
    drafting = Drafting(drafter, spec.kind.name, spec.drafted, temperature > 0)
    return commands_for(target, drafting, measured)


def commands_for(target: Served, whole: Drafting, measured: Bench | None = None) -> dict[str, str]:
    """Each server's command. For an adapter that a server would misread, it first merges it.

    The server that `bench` has `measured` drafts the number of tokens that was best there.
    """
    commands = {}
    for server, command in {VLLM: _vllm, SGLANG: _sglang, LLAMA_CPP: _llama_cpp}.items():
        best = measured.best_drafted_tokens if measured and measured.server == server else None
        drafting = whole._replace(tokens=best or whole.tokens)
        if not target.base or (server in target.unmerged_in and target.rank <= _VLLM_RANKS[-1]):
            commands[server] = command(target, drafting)
            continue
        merged = Served(
            f"./{Path(target.model).name}-merged",
            None,
            target.trust_remote_code,
            recurrent=target.recurrent,
        )
        keys = target.keys | ({"trust_remote_code": "true"} if target.trust_remote_code else {})
        settings = "".join(f" --set {quote(f'target.{k}={v}')}" for k, v in keys.items())
        commands[server] = (
            f"asyncdflash merge {quote(target.model)} --out {quote(merged.model)}{settings} && "
            + (_converted(quote(merged.model)) if server == LLAMA_CPP else "")
            + command(merged, drafting)
        )
    return commands


def _vllm(target: Served, drafting: Drafting) -> str:
    speculation: dict[str, Any] = {
        "method": drafting.method,
        "model": drafting.folder,
        "num_speculative_tokens": drafting.tokens,
    }
    if drafting.sampled:
        speculation["draft_sample_method"] = "probabilistic"
    text = json.dumps(speculation, ensure_ascii=False, separators=(",", ":"))
    options = shlex.quote(text.encode(errors="backslashreplace").decode())
    command = f"vllm serve {_whole_model(target)} --speculative-config {options}"
    limits = [_VLLM_STATES] if target.recurrent else []
    if target.base and (requests := _VLLM_BATCH // (drafting.tokens + 1)) < _VLLM_REQUESTS:
        limits.append(requests)
    if limits:
        command += f" --max-num-seqs {min(limits)}"
    if not target.base:
        return command
    rank = min(rank for rank in _VLLM_RANKS if rank >= target.rank)
    return (
        f"{command} --enable-lora --max-lora-rank {rank} "
        f"--lora-modules adapter={_folder(target.model, target.revision)}{_ASK.format('adapter')}"
    )


def _sglang(target: Served, drafting: Drafting) -> str:
    command = (
        f"python -m sglang.launch_server --model-path {_whole_model(target)} "
        f"--speculative-algorithm {drafting.method.upper()} "
        f"--speculative-draft-model-path {quote(drafting.folder)} "
        f"--speculative-num-draft-tokens {drafting.tokens + 1}"
    )
    if drafting.kind == "dspark":  # Otherwise it insists on the config's block_size.
        command += f" --speculative-dspark-block-size {drafting.tokens}"
    if drafting.kind == "lilicorr" and drafting.sampled:
        command = f"SGLANG_ENABLE_LILICORR_SAMPLING=1 {command}"
    if not target.base:
        return command
    return (
        f"{command} --enable-lora --lora-paths adapter={_folder(target.model, target.revision)}"
        + _ASK.format("base:adapter")
    )


def _llama_cpp(target: Served, drafting: Drafting) -> str:
    before = option = ""
    if target.base:
        folder, option = _folder(target.base, target.base_revision), " --lora adapter.gguf"
        before = (
            f"{_converted(folder)}python convert_lora_to_gguf.py "
            f"{_folder(target.model, target.revision)} --base {folder} --outfile adapter.gguf && "
        )
    sampling = " --spec-draft-sampling probabilistic" * drafting.sampled
    return (
        f"{before}asyncdflash export {quote(drafting.folder)} "
        "--out drafter.gguf --target-gguf target.gguf && "
        f"llama-server --model target.gguf{option} "
        f"--model-draft drafter.gguf --spec-type draft-{drafting.method} "
        f"--spec-draft-n-max {drafting.tokens}{sampling}"
    )


def quote(text: str) -> str:
    """A shell word for this text. A name that is not UTF-8 can be typed only as $'caf\\xe9'."""
    if as_text(name := as_name(text)) == name:
        return shlex.quote(name)
    return "$'" + as_text(name.replace("\\", "\\\\").replace("'", "\\'")) + "'"


def _converted(folder: str) -> str:
    return f"python convert_hf_to_gguf.py {folder} --outfile target.gguf && "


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
