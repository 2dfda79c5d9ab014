"""How to serve a drafter: each server's command, and the speed-up that `bench` measured with it.

What a run keeps of `bench` has none of the user's prompts, paths or addresses.
"""

import json
import logging
import shlex
import zlib
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from asyncdflash import files
from asyncdflash.errors import InputError
from asyncdflash.files import Damaged, as_name, as_text, read_stored, with_fields_of, write_stored
from asyncdflash.model.drafter.kinds import KINDS
from asyncdflash.model.drafter.spec import DrafterSpec
from asyncdflash.model.target.families import LLAMA_CPP, SGLANG, VLLM
from asyncdflash.model.target.served import Served

log = logging.getLogger(__name__)

FORMAT = 1
NAME = "bench.json"
_MARK_BYTES = 2**22  # Every step changes the weights, so their start tells drafters apart.
_UNFAIR = ("The baseline ", "The figures are too high")  # how such findings begin

_VLLM_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # all that --max-lora-rank takes, from 8
# vLLM's least defaults on a GPU. With an adapter, a batch must hold every request's whole block.
_VLLM_BATCH, _VLLM_REQUESTS = 2048, 256
_VLLM_STATES = 128  # It must have room for a recurrent state for each request, or it refuses.
_ASK = ' # requests must ask for the model "{}"'


@dataclass(frozen=True, kw_only=True)
class Load:
    """The figures at one concurrency. A range is the lowest and the highest of the turns."""

    concurrency: int
    acceptance_length: float | None  # None if the server did not draft, or its counts are not ours
    tokens_per_second: float
    tokens_per_second_range: list[float]
    baseline_tokens_per_second: float | None = None  # These three are None with no baseline.
    speedup: float | None = None
    speedup_range: list[float] | None = None


@dataclass(frozen=True, kw_only=True)
class Bench(Load):
    """The result of `bench`. The fields of `Load` are those at the first concurrency."""

    server: str  # "vLLM", "SGLang" or "llama.cpp", as in `serving_commands`
    date: str
    prompts: int
    temperature: float
    loads: list[Load]  # one for each concurrency
    findings: list[str] = field(default_factory=list)  # each is a fault and its cure
    drafted_tokens: int | None = None  # the most that the server drafted in a round
    acceptance_by_slot: list[float] = field(default_factory=list)  # from slot 1, as in `eval`
    round_cost: float | None = None  # what drafting and verifying once costs, in plain steps
    best_drafted_tokens: int | None = None  # None if it could not be worked out
    best_speedup_estimate: float | None = None  # with that number; worked out, and not measured
    other_traffic: bool | None = None  # whether any disturbed a turn; None if that is not known
    stops_paying_at: int | None = None  # the lowest concurrency with a speed-up of 1 or less

    @property
    def is_fair(self) -> bool:
        """Whether the speed-up is the drafter's own, so that it can be quoted with no findings."""
        return not (self.other_traffic or any(one.startswith(_UNFAIR) for one in self.findings))


def gain_in_words(result: Bench | None) -> str:
    """The sentence that goes with the serving commands. It promises only what was measured."""
    if not (result and result.speedup and result.acceptance_length and result.is_fair):
        return (
            "No speed-up has been measured, and a drafter can slow a server down, most of all on a "
            "CPU. `asyncdflash bench` measures yours, and finds the best number of drafted tokens."
        )
    drafted, best = result.drafted_tokens, result.best_drafted_tokens
    text = (
        f"`asyncdflash bench` measured {result.server} at {result.speedup:.2f} times its baseline"
    )
    text += f" at concurrency {result.concurrency}" + f", drafting {drafted}" * bool(drafted)
    text += "." if result.speedup > 1 else ", so the drafter slowed it down."
    if best and best != drafted:
        text += f" Its command now drafts {best}, which should be faster but is not measured."
    return text


def require_free(run: Path) -> None:
    """Refuse a run's folder whose `bench.json` is somebody else's."""
    files.require_ours({run / NAME: _is_ours}, "move it, since `bench` keeps its result there")


def save_bench(run: Path, result: Bench) -> None:
    """Keep a result in a run's folder, as that of the drafter which is there now."""
    require_free(run)
    write_stored(run / NAME, FORMAT, {"drafter_mark": _mark(run), **asdict(result)})


def load_bench(run: Path) -> Bench | None:
    """The result in a run's folder, or None if there is none for the drafter that is there now."""
    path = run / NAME
    if not path.exists():
        return None
    try:
        values = read_stored(path, FORMAT, "drafter_mark", "loads")
        loads = [with_fields_of(Load, load) for load in values["loads"]]
        result = with_fields_of(Bench, values | {"loads": loads})
        return result if values["drafter_mark"] == _mark(run) else None
    except (OSError, InputError, TypeError, AttributeError) as error:
        why = error if isinstance(error, OSError | InputError) else Damaged(path, error)
        log.warning("%s; run `asyncdflash bench` again", why)
        return None


def _is_ours(path: Path) -> bool:
    return {"format", "drafter_mark"} <= json.loads(path.read_bytes()).keys()


def _mark(run: Path) -> str:
    with (run / "drafter/model.safetensors").open("rb") as weights:
        return f"{zlib.crc32(weights.read(_MARK_BYTES)):08x}"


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
