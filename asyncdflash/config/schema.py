"""This module declares every config key with its type and range; docs/config.md explains each.

A default of `None` means that the key is off, or that its value follows from the target or the
machine.
"""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import platformdirs
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from asyncdflash.files import as_name


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _device(name: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9]\d*))?", name):
        raise ValueError('a device is "cpu" or "cuda:N", as in ["cuda:0", "cuda:1"]')
    return "cuda:0" if name == "cuda" else name


def _span(place: str) -> str:
    return "+".join(map(_device, place.split("+")))


def _home(path: str) -> str:
    if path.startswith("~") and os.path.expanduser(path) == path:
        raise ValueError("there is no such home folder; write ~/ for yours, or ./~ for a name")
    return as_name(path)


def _same_path(name: str) -> str:
    return os.path.normpath(os.path.expanduser(name))


def _by_path(table: Any) -> Any:
    """TOML reads `chats.jsonl = 3`, with no quotes, as a table `chats` that has a key `jsonl`."""
    if not isinstance(table, dict):
        return table
    flat: dict[str, Any] = {}
    for name, value in table.items():
        inner = _by_path(value) if isinstance(value, dict) else None
        flat |= {name: value} if inner is None else {f"{name}.{k}": v for k, v in inner.items()}
    return flat


# These limits are far above any real run's needs, and far below what would overflow a tensor's
# index or a timer.
Positive = Annotated[int, Field(gt=0, le=10**12)]
Count = Annotated[int, Field(ge=0, le=10**12)]
Size = Annotated[int, Field(gt=0, le=10**9)]
Seconds = Annotated[float, Field(gt=0, le=10**9)]
Quantity = Annotated[float, Field(ge=0, le=10**9)]
Place = Annotated[str, AfterValidator(_home)]
Strings = Annotated[list[str], BeforeValidator(_listed)]
Devices = Annotated[
    list[Annotated[str, AfterValidator(_device)]], Field(min_length=1), BeforeValidator(_listed)
]
Spans = Annotated[
    list[Annotated[str, AfterValidator(_span)]], Field(min_length=1), BeforeValidator(_listed)
]
Temperature = Annotated[float, Field(ge=0, le=1000)]
KindName = Literal["dflash", "dflash2", "dspark", "lilicorr"]
DEFAULT_KIND: KindName = "dflash2"


class Section(BaseModel):
    """A section is one table of the config. It is frozen, and refuses keys that it lacks."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


class TargetConfig(Section):
    """The `target.*` keys name the model that the drafter is for, and say how to load it."""

    model: Place = ""
    revision: str | None = None
    base: Place | None = None
    base_revision: str | None = None
    dtype: Literal["auto", "fastest", "float32", "bfloat16"] = "auto"
    trust_remote_code: bool = False


class DrafterConfig(Section):
    """The `drafter.*` keys set the drafter's kind and size, or name one to start from."""

    kind: KindName | None = None
    layers: Annotated[int, Field(gt=0, le=256)] | None = None
    block_size: Annotated[int, Field(ge=2, le=128)] | None = None
    target_layers: Annotated[list[Count], Field(min_length=1)] | None = None
    mlp_size: Annotated[int, Field(gt=0, le=2**20)] | None = None
    selector_rank: Annotated[int, Field(gt=0, le=2**14)] | None = None
    markov_rank: Annotated[int, Field(gt=0, le=2**14)] | None = None
    sample_from_anchor: bool | None = None
    lilicorr_hidden_size: Annotated[int, Field(gt=0, le=2**14, multiple_of=8)] | None = None
    mask_token_id: Count | None = None
    sliding_window: Size | None = None
    sliding_layers: list[Count] | None = None
    init: str | None = None


class DataConfig(Section):
    """The `data.*` keys say what to train on, and how it is read."""

    paths: Strings = []
    max_length: Annotated[int, Field(ge=4, le=10**9)] | None = None
    limit: Positive | None = None
    regenerate: bool = False
    invent: Count = 0
    holdout: Count | None = None
    columns: dict[str, str] = {}
    skip_malformed: bool = False
    thinking: bool | None = None
    weights: Annotated[dict[str, Quantity], BeforeValidator(_by_path)] = {}
    answer_last: bool = True
    learn_once: bool = True
    unpack_json: bool | None = None

    @property
    def entries(self) -> list[str]:
        """The sources are named by the distinct paths, and then by `data.invent` if it is set."""
        return [*dict.fromkeys(self.paths), *["data.invent"] * bool(self.invent)]

    @property
    def shares(self) -> list[float] | None:
        """Each of `entries` gets this share of the trained tokens. It is None with no weights."""
        if not (self.weights and self.paths):
            return None
        weights = {_same_path(name): weight for name, weight in self.weights.items()}
        given = [weights[_same_path(name)] for name in self.entries]
        return [weight / sum(given) for weight in given]

    @model_validator(mode="after")
    def _a_weight_each(self) -> Self:
        if not (self.weights and self.paths):
            return self
        entries, named = (
            {_same_path(n): n for n in names} for names in (self.entries, self.weights)
        )
        if strays := [name for key, name in named.items() if key not in entries]:
            raise ValueError(
                f"data.weights has {strays[0]!r}, which is not in data.paths; "
                f"use the names {', '.join(map(repr, self.entries))}"
            )
        if missing := [name for key, name in entries.items() if key not in named]:
            raise ValueError(
                f"data.weights has no weight for {missing[0]!r}; give it one, or 0 to leave it out"
            )
        if len(named) < len(self.weights):
            raise ValueError("data.weights has one path twice, in two spellings; keep one")
        if not any(self.weights.values()):
            raise ValueError("every one of data.weights is 0, which leaves nothing to train on")
        return self


class GenerateConfig(Section):
    """The `generate.*` keys say how the target writes answers, here or through a server."""

    max_new_tokens: Positive = 512
    temperature: Temperature = 0.0
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: Count | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(gt=0, le=2)] | None = None
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    engine: Literal["auto", "transformers", "vllm"] = "auto"
    python: Place | None = None
    batch_size: Positive = 64
    endpoint: str | None = None
    endpoint_model: str | None = None
    concurrency: Positive = 32
    timeout_seconds: Seconds = 600.0
    retries: Count = 6
    max_failed: Annotated[float, Field(ge=0, le=1)] | None = None


class TrainConfig(Section):
    """The `train.*` keys set the steps, the loss, the optimiser and the checkpoints."""

    steps: Positive | None = None
    epochs: Positive | None = None
    step_tokens: Positive | None = None
    micro_tokens: Size | None = None
    anchors: Size | None = None
    first_block_size: Annotated[int, Field(ge=2, le=128)] | None = None
    objective: Literal["ce", "kl", "lk", "l1"] | None = None
    loss: Literal["decay", "dpace"] | None = None
    gamma: Annotated[float, Field(ge=0.02, le=10**9)] | None = None
    vocabulary: Literal["full", "seen"] | None = None
    keep_features_gb: Quantity | None = None
    features_dir: str | None = None
    checkpoint_activations: bool | None = None
    optimizer: Literal["adamw", "muon"] | None = None
    muon_rows: Size | None = None
    lr: Annotated[float, Field(gt=0, le=1)] | None = None
    lr_warmup: Annotated[float, Field(ge=0, lt=1)] = 0.04
    weight_decay: Annotated[float, Field(ge=0, le=100)] = 0.0
    clip: Annotated[float, Field(ge=1e-9, le=10**12)] = 1.0
    checkpoint_every: Count = 1000
    checkpoint_minutes: Quantity = 15.0
    holdout_every: Count | None = None
    keep_checkpoints: Positive = 3
    timeline: bool = False

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("set train.steps or train.epochs, not both")
        return self


class ServeConfig(Section):
    """The `serve.*` keys say how the drafter will be used."""

    temperature: Temperature = 0.0


class WorkersConfig(Section):
    """The `workers.*` keys place the target and the drafter on devices and in processes."""

    targets: Spans | None = None
    drafters: Devices | None = None
    processes: Annotated[int, Field(gt=0, le=1024)] | None = None
    reduce: Literal["copies", "nccl"] = "copies"
    timeout_seconds: Seconds = 600.0


class CompileConfig(Section):
    """The `compile.*` keys say which models go through `torch.compile`."""

    enabled: bool = True
    target: bool | None = None


class CacheConfig(Section):
    """The `cache.*` keys say where bundles are kept, and whose bundles are trusted."""

    dir: Place | None = None
    remote: str | None = None
    trust: Annotated[list[Place], BeforeValidator(_listed)] = []
    allow_unsigned: bool = False
    require: bool = False
    timeout_seconds: Seconds = 60.0

    @property
    def folder(self) -> Path:
        """The local cache is in `cache.dir`, else `ASYNCDFLASH_CACHE_DIR`, else the user's own."""
        chosen = self.dir or os.environ.get("ASYNCDFLASH_CACHE_DIR")
        return Path(
            os.path.expanduser(chosen or platformdirs.user_cache_dir("asyncdflash"))
        ).absolute()


class TrackConfig(Section):
    """The `track.*` keys turn on TensorBoard and Weights & Biases."""

    tensorboard: bool = False
    wandb: str | None = None


class Config(Section):
    """A config holds all the settings of a command, in one section for each TOML table."""

    format: Literal[1] = 1
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    target: TargetConfig = TargetConfig()
    drafter: DrafterConfig = DrafterConfig()
    data: DataConfig = DataConfig()
    generate: GenerateConfig = GenerateConfig()
    train: TrainConfig = TrainConfig()
    serve: ServeConfig = ServeConfig()
    workers: WorkersConfig = WorkersConfig()
    compile: CompileConfig = CompileConfig()
    cache: CacheConfig = CacheConfig()
    track: TrackConfig = TrackConfig()

    @model_validator(mode="after")
    def _answers_as_served(self) -> Self:
        if self.serve.temperature and "temperature" not in self.generate.model_fields_set:
            vars(self)["generate"] = self.generate.model_copy(update=dict(self.serve))
        return self

    def with_defaults(self, **sections: dict[str, Any]) -> Self:
        """A copy in which the given values fill the keys that are still `None`."""
        filled = {}
        for name, values in sections.items():
            section = getattr(self, name)
            unset = {key: value for key, value in values.items() if getattr(section, key) is None}
            filled[name] = section.model_copy(update=unset)
        return self.model_copy(update=filled)
