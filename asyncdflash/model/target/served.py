"""This module records what a server needs in order to run the target that was trained for."""

from dataclasses import dataclass, field
from typing import Any, Self

from asyncdflash.base.files import expanded
from asyncdflash.base.stored import with_fields_of
from asyncdflash.config import TargetConfig
from asyncdflash.model.target.adapter import Adapter
from asyncdflash.model.target.families import LLAMA_CPP, SGLANG, VLLM
from asyncdflash.model.target.pretrained import load_model_config, load_tokenizer
from asyncdflash.model.target.source import Source, locate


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

    @classmethod
    def of(cls, target: TargetConfig, given: TargetConfig | None = None) -> Self:
        """Describe the target as it is now. `given` is the config before its commits were known."""
        found = locate(target)
        named = (
            found.named.name,
            found.named.revision,
            target.trust_remote_code,
            _asked(given or target),
        )
        if not found.adapter:
            return cls(*named)
        adapter, base = Adapter(found.adapter), found.base
        servers = _unmerged_in(adapter, target, base)
        return cls(*named, base.name, base.revision, adapter.settings.get("r") or 0, servers)

    @classmethod
    def recorded(cls, record: dict[str, Any]) -> Self:
        """Read it from a run's record. Earlier releases stored only the target's name."""
        return with_fields_of(cls, record.get("served", {}) | {"model": record["target"]})

    def resumed(self, target: TargetConfig) -> TargetConfig:
        """Return the target at the recorded commits, unless it asks for another one."""
        same = self.model in (target.model, str(expanded(target.model).absolute()))
        if not same or _asked(target) not in ([None, None], self.asked):
            return target
        same_base = target.base in (None, self.base)
        base_revision = self.base_revision if same_base else target.base_revision
        return target.model_copy(update={"revision": self.revision, "base_revision": base_revision})

    @property
    def keys(self) -> dict[str, str]:
        """The `target.*` keys that, beside `model`, name these very files."""
        keys = {"revision": self.revision, "base": self.base, "base_revision": self.base_revision}
        return {key: value for key, value in keys.items() if value}


def _asked(target: TargetConfig) -> list[str | None]:
    return [target.revision, target.base_revision]


def _unmerged_in(adapter: Adapter, target: TargetConfig, base: Source) -> list[str]:
    """Servers give a drafter the base's embedding and head, and prompt with the base's template."""
    config = load_model_config(target)
    renamed = config.get_text_config() is not config and adapter.is_of_the_text_model
    alone = {"model": base.name, "revision": base.revision, "base": None, "base_revision": None}
    ours, theirs = (
        (one.get_vocab(), one.chat_template, one.eos_token)
        for one in map(load_tokenizer, (target, target.model_copy(update=alone)))
    )
    if renamed or ours != theirs or not adapter.is_plain_lora:
        return []
    # The other two scale by alpha / rank whatever the adapter says.
    return [VLLM] if adapter.settings.get("use_rslora") else [VLLM, SGLANG, LLAMA_CPP]
