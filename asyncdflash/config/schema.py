"""Every config key, with its type, its range and its marks. The manual's reference explains each.

A default of `None` means that the key is off, or that its value follows from the target or the
machine.
"""

import os
import re
from collections.abc import Iterable, Mapping
from enum import Enum, auto
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import platformdirs
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from asyncdflash.files import as_name


class Mark(Enum):
    """What a key means beyond its value. A key carries its marks where it is declared."""

    RESUME = auto()  # a resume must agree on it
    ANSWERS = auto()  # so must the resume of a run that trains on the target's own answers
    SERVED = auto()  # a drafter records it, since it decides what the target writes in serving
    LOCAL = auto()  # it may differ between the processes of a run
    PATH = auto()  # it may name files, so a run stores it as an absolute path


RESUME, ANSWERS, SERVED, LOCAL, PATH = Mark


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


def _start(name: str) -> str:
    word = name.strip().lower() or "none"
    return word if word in ("auto", "none") else name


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
ObjectiveName = Literal["ce", "kl", "lk", "l1"]
LossName = Literal["decay", "dpace"]
DEFAULT_KIND: KindName = "dflash2"


class Section(BaseModel):
    """A section is one table of the config. It is frozen, and refuses keys that it lacks."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    def changed(self, **values: Any) -> Self:
        """A copy with these values, which are not checked. A dict changes some keys of a table."""
        for name, value in values.items():
            if isinstance(table := getattr(self, name), Section) and isinstance(value, dict):
                values[name] = table.changed(**value)
        return self.model_copy(update=values)


class TargetConfig(Section):
    """The `target.*` keys name the model that the drafter is for, and say how to load it."""

    model: Annotated[Place, LOCAL, PATH] = ""
    revision: Annotated[str | None, LOCAL] = None
    base: Annotated[Place | None, LOCAL, PATH] = None
    base_revision: Annotated[str | None, LOCAL] = None
    dtype: Literal["auto", "fastest", "float32", "bfloat16"] = "auto"
    trust_remote_code: bool = False
    engine: Annotated[Literal["auto", "transformers", "vllm"], LOCAL] = "auto"


class DrafterConfig(Section):
    """The `drafter.*` keys set the drafter's kind and size, or name one to start from."""

    kind: Annotated[KindName | None, RESUME] = None
    layers: Annotated[int | None, Field(gt=0, le=256), RESUME] = None
    block_size: Annotated[int | None, Field(ge=2, le=128), RESUME] = None
    target_layers: Annotated[list[Count] | None, Field(min_length=1), RESUME] = None
    heads: Annotated[int | None, Field(gt=0, le=1024), RESUME] = None
    kv_heads: Annotated[int | None, Field(gt=0, le=1024), RESUME] = None
    head_dim: Annotated[int | None, Field(ge=2, le=1024, multiple_of=2), RESUME] = None
    mlp_size: Annotated[int | None, Field(gt=0, le=2**20), RESUME] = None
    selector_rank: Annotated[int | None, Field(gt=0, le=2**14), RESUME] = None
    markov_rank: Annotated[int | None, Field(gt=0, le=2**14), RESUME] = None
    sample_from_anchor: Annotated[bool | None, RESUME] = None
    lilicorr_hidden_size: Annotated[int | None, Field(gt=0, le=2**14, multiple_of=8), RESUME] = None
    mask_token_id: Count | None = None
    sliding_window: Annotated[Size | None, RESUME] = None
    sliding_layers: Annotated[list[Count] | None, RESUME] = None
    causal: Annotated[bool | None, RESUME] = None
    init: Annotated[str, AfterValidator(_start), RESUME, LOCAL, PATH] = "auto"

    @property
    def warm(self) -> bool:
        """Whether `init` names a drafter."""
        return self.init not in ("auto", "none")


class DataConfig(Section):
    """The `data.*` keys say what to train on, and how it is read."""

    paths: Annotated[Strings, LOCAL, PATH] = []
    max_length: Annotated[int | None, Field(ge=4, le=10**9), RESUME] = None
    limit: Annotated[Positive | None, ANSWERS] = None
    regenerate: Annotated[Literal["auto", True, False], RESUME] = "auto"
    invent: Annotated[Count, RESUME] = 0
    holdout: Count | None = None
    columns: Annotated[dict[str, str], ANSWERS] = {}
    skip_malformed: bool = False
    thinking: Annotated[bool | None, SERVED] = None
    weights: Annotated[dict[str, Quantity], BeforeValidator(_by_path), RESUME, LOCAL, PATH] = {}
    answer_last: bool = True
    learn_once: bool = True
    unpack_json: bool | None = None
    images: Annotated[bool | None, RESUME] = None  # It stays None for a target that takes none.
    image_folder: Annotated[Place | None, LOCAL, PATH] = None

    @property
    def rewrites(self) -> bool:
        """Whether the answers are to be rewritten, whoever wrote them."""
        return self.regenerate is True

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

    max_new_tokens: Annotated[Positive, ANSWERS] = 512
    temperature: Annotated[Temperature, ANSWERS] = 0.0
    top_p: Annotated[float | None, Field(gt=0, le=1), ANSWERS, SERVED] = None
    top_k: Annotated[Count | None, ANSWERS, SERVED] = None
    min_p: Annotated[float | None, Field(ge=0, le=1), ANSWERS, SERVED] = None
    repetition_penalty: Annotated[float | None, Field(gt=0, le=2), ANSWERS, SERVED] = None
    presence_penalty: Annotated[float | None, Field(ge=-2, le=2), ANSWERS, SERVED] = None
    frequency_penalty: Annotated[float | None, Field(ge=-2, le=2), ANSWERS, SERVED] = None
    engine: Literal["auto", "transformers", "vllm"] = "auto"
    python: Annotated[Place | None, LOCAL, PATH] = None
    batch_size: Positive = 64
    endpoint: str | None = None
    endpoint_model: str | None = None
    concurrency: Positive = 32
    timeout_seconds: Seconds = 600.0
    retries: Count = 6
    max_failed: Annotated[float, Field(ge=0, le=1)] | None = None


class TrainConfig(Section):
    """The `train.*` keys set the steps, the loss, the optimiser and the checkpoints."""

    steps: Annotated[Positive | None, RESUME] = None
    epochs: Annotated[Positive | None, RESUME] = None
    minutes: Annotated[float | None, Field(gt=0, le=10**7), RESUME] = None
    step_tokens: Annotated[Positive | None, RESUME] = None
    micro_tokens: Annotated[Size | None, LOCAL] = None
    anchors: Annotated[Size | None, RESUME] = None
    first_block_size: Annotated[int | None, Field(ge=2, le=128), RESUME] = None
    objective: Annotated[ObjectiveName | None, RESUME] = None
    loss: Annotated[LossName | None, RESUME] = None
    gamma: Annotated[float | None, Field(ge=0.02, le=10**9), RESUME] = None
    vocabulary: Annotated[Literal["full", "seen"] | None, RESUME] = None
    keep_features_gb: Quantity | None = None
    features_dir: Annotated[str | None, LOCAL, PATH] = None
    checkpoint_activations: Annotated[bool | None, LOCAL] = None
    optimizer: Annotated[Literal["adamw", "muon"] | None, RESUME] = None
    muon_rows: Annotated[Size | None, RESUME] = None
    lr: Annotated[float | None, Field(gt=0, le=1), RESUME] = None
    lr_warmup: Annotated[float, Field(ge=0, lt=1), RESUME] = 0.04
    lr_hold: Annotated[float | None, Field(ge=0, lt=1), RESUME] = None
    weight_decay: Annotated[float, Field(ge=0, le=100), RESUME] = 0.0
    clip: Annotated[float, Field(ge=1e-9, le=10**12), RESUME] = 1.0
    checkpoint_every: Count = 1000
    checkpoint_minutes: Quantity = 15.0
    holdout_every: Count | None = None
    keep_checkpoints: Positive = 3
    timeline: Annotated[bool, LOCAL] = False

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("set train.steps or train.epochs, not both")
        return self


class ServeConfig(Section):
    """The `serve.*` keys say how the drafter will be used."""

    temperature: Annotated[Temperature, RESUME] = 0.0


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
    target: Annotated[bool | None, LOCAL] = None


class CacheConfig(Section):
    """The `cache.*` keys say where bundles are kept, and whose bundles are trusted."""

    dir: Annotated[Place | None, PATH] = None
    remote: Annotated[str | None, PATH] = None
    trust: Annotated[list[Place], BeforeValidator(_listed), PATH] = []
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
    seed: Annotated[int, Field(ge=0, lt=2**32), RESUME] = 0
    target: TargetConfig = TargetConfig()
    drafter: DrafterConfig = DrafterConfig()
    data: DataConfig = DataConfig()
    generate: GenerateConfig = GenerateConfig()
    train: TrainConfig = TrainConfig()
    serve: ServeConfig = ServeConfig()
    workers: Annotated[WorkersConfig, LOCAL] = WorkersConfig()
    compile: CompileConfig = CompileConfig()
    cache: Annotated[CacheConfig, LOCAL] = CacheConfig()
    track: Annotated[TrackConfig, LOCAL] = TrackConfig()

    @model_validator(mode="after")
    def _answers_as_served(self) -> Self:
        if self.serve.temperature and "temperature" not in self.generate.model_fields_set:
            vars(self)["generate"] = self.generate.changed(temperature=self.serve.temperature)
        return self

    def with_defaults(self, **sections: dict[str, Any]) -> Self:
        """A copy in which the given values fill the keys that are not set, or are `None`."""
        for name, values in sections.items():
            table = getattr(self, name)
            given = {key for key in table.model_fields_set if getattr(table, key) is not None}
            sections[name] = {key: value for key, value in values.items() if key not in given}
        return self.changed(**sections)

    def values_of(self, keys: Iterable[str]) -> dict[str, Any]:
        """The values of these keys, each named as `--set` takes it."""
        return {key: attrgetter(key)(self) for key in keys}

    @property
    def asked(self) -> list[str]:
        """The keys that were given, as `known_keys` names them."""
        tables = self.model_dump(exclude_unset=True)
        keys = (key.partition(".") for key in known_keys())
        return [a + dot + b for a, dot, b in keys if a in tables and (not b or b in tables[a])]

    def with_keys(self, values: Mapping[str, Any]) -> Self:
        """As `changed`, for keys of the form `section.key`."""
        return self.changed(**by_section(values))


def known_keys(mark: Mark | None = None) -> list[str]:
    """Every key, as `section.key` or as a bare name, or only those with a `mark`."""
    marks = {}
    for name, field in Config.model_fields.items():
        if isinstance(field.default, Section):
            for key, inner in type(field.default).model_fields.items():
                marks[f"{name}.{key}"] = field.metadata + inner.metadata
        else:
            marks[name] = field.metadata
    return [key for key in marks if mark is None or mark in marks[key]]


def by_section(values: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Sort the values of keys of the form `section.key` into tables."""
    tables: dict[str, dict[str, Any]] = {}
    for name, value in values.items():
        section, key = name.split(".")
        tables.setdefault(section, {})[key] = value
    return tables
