"""Tiny random targets and drafters, the lines that serve them, and the blocks that we draft."""

import functools
import shlex
from dataclasses import dataclass, replace

import safetensors.torch
import torch

from asyncdflash.config import TargetConfig
from asyncdflash.generate.speculative import Draft, features_along
from asyncdflash.model.drafter.folder import load_drafter, save_drafter
from asyncdflash.model.drafter.kinds import KINDS
from asyncdflash.model.drafter.spec import DrafterSpec
from asyncdflash.model.target.pretrained import auto_class, load_model, load_model_config
from asyncdflash.model.target.served import Served
from asyncdflash.outputs.serving import Drafting, commands_for
from tests.model.drafter.parts import random_weights, spec_for
from tests.targets import HYBRID, save_tiny_adapter, save_tiny_target

# The narrowest heads that vLLM's kernels for the CPU take.
SIZES = {"hidden_size": 64, "head_dim": 32}
RECURRENT = {
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "full_attention_interval": 2,
    "mtp_num_hidden_layers": 1,
    "rope_parameters": HYBRID["rope_parameters"] | {"mrope_section": [2, 1, 1]},
}
TARGETS = {
    "plain": ("qwen3", {}),
    "tied": ("llama", {}),
    "hybrid": ("qwen3_5", RECURRENT),
    "hybrid text": ("qwen3_5_text", RECURRENT),
    "gemma": ("gemma4_text", {"global_head_dim": 32}),
    "gemma with a head": ("gemma4_text", {"global_head_dim": 32, "tie_word_embeddings": False}),
    # These have a head of their own, and a config that says otherwise.
    "untied": ("llama", {"tie_word_embeddings": False}),
    "untied hybrid": ("qwen3_5", RECURRENT),
}
ADAPTERS = {"adapter": "plain", "hybrid adapter": "hybrid", "untied adapter": "untied"}
DRAFTERS = {
    "full": {},
    "window": {"layers": 3, "sliding_window": 8, "sliding_layers": [0, 1]},
    "causal window": {"sliding_window": 8, "sliding_layers": [0, 1], "causal": True},
    "own heads": {"heads": 8, "kv_heads": 4, "head_dim": 64, "mlp_size": 96},
    "after the anchor": {"sample_from_anchor": False},
}
OWN_SIZES = {"dspark": {"markov_rank": 8}, "lilicorr": {"lilicorr_hidden_size": 16}}
OWN_TENSORS = {
    "dflash": "hidden_norm.weight",
    "dflash2": "candidate_selector.successor_codebook",
    "dspark": "markov_head.markov_w2.weight",
    "lilicorr": "lilicorr.context_proj.weight",
}
# The kind, the target, the drafter's layout, and any fewer tokens that `bench` may ask for.
COMPARED = [
    *(
        (kind, *rest)
        for kind in KINDS
        for rest in [
            ("plain", "full", None),
            ("tied", "window", None),
            ("adapter", "full", None),
            ("hybrid", "window", None),
            ("plain", "causal window", 2),
        ]
    ),
    ("dflash2", "plain", "own heads", None),
    ("dflash", "hybrid", "own heads", None),
    ("dspark", "plain", "after the anchor", None),
    ("dflash", "hybrid text", "full", None),
    ("dflash", "hybrid adapter", "full", None),
    ("dflash", "untied", "full", None),
    ("dflash", "untied hybrid", "full", None),
    *((kind, "gemma", "full", None) for kind in ("dflash", "dflash2", "lilicorr")),
]
PROMPTS = [[(7 * at * at + seed) % 250 + 4 for at in range(seed)] for seed in (5, 21, 34)]


class Refused(Exception):
    """A server's code raised an error, and this is its traceback."""


@dataclass(frozen=True)
class Case:
    target: TargetConfig
    drafter: str
    spec: DrafterSpec
    tokens: int  # that the server is asked to draft

    def line(self, server, sampled=False, cards=1):
        """The command that `train` prints."""
        drafting = Drafting(self.drafter, self.spec.kind.name, self.tokens, sampled)
        return commands_for(Served.of(self.target, span=cards), drafting)[server]

    @functools.cached_property
    def model(self):
        return load_model(self.target, "cpu")

    @torch.no_grad()
    def features(self, tokens):
        return torch.cat([*features_along(self.model, self.spec.target_layers, tokens).values()], 1)

    def blocks(self, sequences, flipped=None, **changes):
        """The greedy blocks of each (tokens, anchors), perhaps by a changed drafter."""
        saved, blocks = load_drafter(self.drafter), []
        weights = saved.weights | ({flipped: saved.weights[flipped].flip(0)} if flipped else {})
        tables = self.model.get_input_embeddings(), self.model.get_output_embeddings()
        for tokens, anchors in sequences:
            draft = Draft(replace(saved.spec, **changes), weights, *(one.weight for one in tables))
            features = self.features(tokens)
            for anchor in anchors:
                draft.extend(features[draft.length : anchor])
                blocks.append(draft.propose(tokens[anchor], self.tokens + 1, _likeliest)[0])
        return blocks

    def check(self, sequences, theirs):
        """A server's blocks are ours, and would not be if it had misread any of these parts."""
        assert theirs == self.blocks(sequences)
        assert len({*map(tuple, theirs)}) >= 5
        for tensor in "layers.1.self_attn.k_norm.weight", OWN_TENSORS[self.spec.kind.name]:
            assert theirs != self.blocks(sequences, flipped=tensor), tensor
        assert theirs != self.blocks(sequences, causal=not self.spec.causal)
        if any(self.spec.windows):
            wider = tuple(window and window + 1 for window in self.spec.windows)
            assert theirs != self.blocks(sequences, windows=wider)
        if base := Served.of(self.target).base:
            assert theirs != replace(self, target=self.target.changed(model=base)).blocks(sequences)


def _likeliest(logits):
    return logits.argmax(1).tolist()


class Cases:
    """Makes each target and each drafter once."""

    def __init__(self, folder):
        self.folder = folder

    def target(self, name):
        if (folder := self.folder / name).exists():
            return folder
        if name in ADAPTERS:
            auto = auto_class(
                load_model_config(TargetConfig(model=str(base := self.target(ADAPTERS[name]))))
            )
            save_tiny_adapter(folder, base, auto=auto)
            return folder
        family, changes = TARGETS[name]
        save_tiny_target(folder, family, **SIZES | changes)
        tensors = safetensors.torch.load_file(path := folder / "model.safetensors")
        if "lm_head.weight" in tensors:  # A few tokens are common, so some drafts are accepted.
            tensors["lm_head.weight"][10:16] *= 3
        safetensors.torch.save_file(tensors, path, {"format": "pt"})
        if name.startswith("untied"):
            path = folder / "config.json"
            path.write_text(path.read_text().replace('embeddings": false', 'embeddings": true'))
        return folder

    def __call__(self, kind, target="plain", drafter="full", tokens=None, block_size=4):
        config = TargetConfig(model=str(self.target(target)), dtype="float32")
        keys = {"kind": kind, "layers": 2, "block_size": block_size, "target_layers": [0, 2]}
        spec = spec_for(
            load_model_config(config), **keys | OWN_SIZES.get(kind, {}) | DRAFTERS[drafter]
        )
        if kind == "lilicorr":
            spec = replace(spec, kind=replace(spec.kind, lilicorr_num_layers=2))
        folder = self.folder / f"{kind} {target} {drafter} {block_size}"
        if not folder.exists():
            weights = random_weights(spec)
            for layer in range(spec.layers):  # Attention that is sharp makes the blocks vary more.
                weights[f"layers.{layer}.self_attn.q_norm.weight"] *= 3
            save_drafter(folder, spec, weights, config.model)
        return Case(config, str(folder), spec, tokens or spec.drafted)


def split(line):
    """A line's variables, and the words after its program."""
    words = shlex.split(line.rpartition(" && ")[2], comments=True)
    count = next(at for at, word in enumerate(words) if "=" not in word)
    return dict(word.split("=", 1) for word in words[:count]), words[count + 1 :]
