"""This module records what a server needs in order to run the target that was trained for."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import safetensors

from asyncdflash.config import TargetConfig
from asyncdflash.errors import InputError
from asyncdflash.files import as_name, expanded, utf8_name, with_fields_of
from asyncdflash.model.target import quantised
from asyncdflash.model.target.adapter import Adapter
from asyncdflash.model.target.families import LLAMA_CPP, SGLANG, VLLM
from asyncdflash.model.target.pretrained import load_model_config, load_tokenizer
from asyncdflash.model.target.source import Source, files_of, locate, stored_tensors
from asyncdflash.model.target.spec import TargetSpec


@dataclass(frozen=True)
class Served:
    """A target as a run records it. Folders are absolute paths, and revisions are commits."""

    model: str
    revision: str | None = None
    trust_remote_code: bool = False
    asked: list[str | None] = field(default_factory=list)  # the two revisions as they were given
    # The rest are for an adapter.
    base: str | None = None
    base_revision: str | None = None
    rank: int = 0
    unmerged_in: list[str] = field(default_factory=list)  # the servers that apply it rightly
    recurrent: bool = False  # whether some layers keep a state in place of keys and values
    cards: int = 1  # that a server must split it over
    family: str = ""  # the `model_type` of its text model
    wrapped: bool = False  # whether that is inside a multimodal model
    # Whether it has a head of its own, though its config says tied. None until it is downloaded.
    untied: bool | None = False

    @classmethod
    def of(cls, target: TargetConfig, given: TargetConfig | None = None, span: int = 1) -> Self:
        """Describe the target as it is now. `given` is the config before its commits were known.

        `span` is the number of cards that the run spreads it over.
        """
        found = locate(target)
        named = (
            found.named.name,
            found.named.revision,
            target.trust_remote_code,
            _asked(given or target),
        )
        config = load_model_config(target)
        spec, text = TargetSpec.of(config), config.get_text_config()
        tied = any(getattr(one, "tie_word_embeddings", False) for one in (config, text))
        recurrent = not {"linear_attention", "mamba", "conv"}.isdisjoint(spec.layer_types)
        whole = cls(
            *named,
            recurrent=recurrent,
            cards=next((cards for cards in spec.splits(spec.heads) if cards >= span), span),
            family=spec.model_type,
            wrapped=text is not config,
            untied=tied and _has_own_head(found.base),
        )
        if not found.adapter:
            return whole
        adapter, base = Adapter(found.adapter), found.base
        servers = _unmerged_in(adapter, target, base)
        rank = adapter.settings.get("r") or 0
        return replace(
            whole, base=base.name, base_revision=base.revision, rank=rank, unmerged_in=servers
        )

    def settled(self) -> Self:
        """The same target, with what its weights say, if they have been downloaded since."""
        if self.untied is not None:
            return self
        base = (self.base, self.base_revision) if self.base else (self.model, self.revision)
        return replace(self, untied=_has_own_head(Source(*base)))

    def merged_into(self, folder: str) -> Self:
        """The same target, once `merge` has written it to a folder."""
        return replace(self, model=folder, revision=None, base=None, base_revision=None)

    @classmethod
    def recorded(cls, record: Mapping[str, Any]) -> Self:
        """Read it from a run's record, where paths are spelled as text."""
        served = with_fields_of(cls, record["served"])
        return replace(
            served, model=as_name(served.model), base=served.base and as_name(served.base)
        )

    def resumed(self, target: TargetConfig) -> TargetConfig:
        """Return the target at the recorded commits, unless it asks for another one."""
        same = self.model in (target.model, str(expanded(target.model).absolute()))
        if not same or _asked(target) not in ([None, None], self.asked):
            return target
        same_base = target.base in (None, self.base)
        base_revision = self.base_revision if same_base else target.base_revision
        return target.changed(revision=self.revision, base_revision=base_revision)

    @property
    def keys(self) -> dict[str, str]:
        """The `target.*` keys that, beside `model`, name these very files."""
        keys = {"revision": self.revision, "base": self.base, "base_revision": self.base_revision}
        return {key: value for key, value in keys.items() if value}


def _asked(target: TargetConfig) -> list[str | None]:
    return [target.revision, target.base_revision]


def _has_own_head(source: Source) -> bool | None:
    """Whether the weights hold a head that is no copy of the embedding. It downloads nothing."""
    try:
        paths = files_of(replace(source, downloads=False))
        files = {name: path for path in paths for name in stored_tensors([path])}
    except InputError:
        return None
    ends = []
    for table in "lm_head.weight", "embed_tokens.weight":
        if not (name := min((one for one in files if one.endswith(table)), key=len, default="")):
            return False
        with utf8_name(files[name]) as path, safetensors.safe_open(path, "pt") as file:
            rows = file.get_slice(name)  # Training moves every row of a head, so a few will do.
            ends.append([rows[:16].tolist(), rows[-16:].tolist()])
    return ends[0] != ends[1]


def _unmerged_in(adapter: Adapter, target: TargetConfig, base: Source) -> list[str]:
    """Servers give a drafter the base's embedding and head, and prompt with the base's template."""
    config = load_model_config(target)
    renamed = config.get_text_config() is not config and adapter.is_of_the_text_model
    alone = target.changed(model=base.name, revision=base.revision, base=None, base_revision=None)
    ours, theirs = (
        (one.get_vocab(), one.chat_template, one.eos_token)
        for one in map(load_tokenizer, (target, alone))
    )
    # vLLM lacks this method, and the GGUF converter refuses it.
    packed = quantised.settings_of(config).get("quant_method") == "bitsandbytes"
    if renamed or packed or ours != theirs or not adapter.is_plain_lora:
        return []
    # The other two scale by alpha / rank whatever the adapter says.
    return [VLLM] if adapter.settings.get("use_rslora") else [VLLM, SGLANG, LLAMA_CPP]
