"""Other trainers' modules, which judge ours.

Their packages import servers and CUDA libraries, so each file is loaded without its package.
"""

import functools
import importlib.metadata
import importlib.util
import sys
from types import SimpleNamespace
from unittest import mock

import torch
import torch.nn.functional as F


@functools.cache
def _alone(distribution, name, **siblings):
    """One file of a package. What it imports from the rest of that package is a stand-in."""
    path = importlib.metadata.distribution(distribution).locate_file(name.replace(".", "/") + ".py")
    spec = importlib.util.spec_from_file_location(name, path)
    module = importlib.util.module_from_spec(spec)
    stand_ins = {}
    for sibling, base in siblings.items():
        full = importlib.util.resolve_name(sibling, name.rpartition(".")[0])
        stand_ins[full] = mock.Mock(**({base: torch.nn.Module} if base else {}))
        for parent in (full.rsplit(".", up)[0] for up in range(1, full.count(".") + 1)):
            stand_ins[parent] = mock.Mock()
    sys.modules.update(stand_ins)
    try:
        spec.loader.exec_module(module)
    finally:
        for stand_in in stand_ins:
            del sys.modules[stand_in]
    return module


def speculators_dflash():
    """Its drafter's module. The package also imports its trainer, for a type's name."""
    sys.modules["speculators.train.data"] = mock.Mock(BatchType=dict)
    return importlib.import_module("speculators.models.dflash.core")


def speculators_losses():
    return _alone("speculators", "speculators.losses.eager")


def dspark_heads(spec):
    theirs = _alone("speculators", "speculators.models.dspark.model_definitions")
    rank, size = spec.kind.markov_rank, spec.vocab_size
    return {
        "markov_head": theirs.MarkovHead(
            verifier_vocab_size=size,
            draft_vocab_size=size,
            markov_rank=rank,
            hidden_size=spec.hidden_size,
        ),
        "confidence_head": theirs.ConfidenceHead(spec.hidden_size + rank),
    }


def _modelopt(name, **siblings):
    return _alone("nvidia-modelopt", f"modelopt.torch.speculative.plugins.{name}", **siblings)


def modelopt_dflash():
    """ModelOpt's drafter, the method that makes its mask when it drafts, and its exporter."""
    drafter = _modelopt("modeling_dflash", **{".dflash_flex_attention": None})
    drafter.is_block_mask = lambda mask: False
    siblings = [".dflash_flex_attention", ".modeling_dflash", ".modeling_fakebase"]
    siblings = dict.fromkeys([*siblings, ".modeling_final_norm", "..dflash.conversion"])
    with mock.patch("unittest.mock.Mock.__call__", lambda *_, **__: lambda cls: cls):
        trainer = _modelopt("hf_dflash", **siblings, **{"..dflash.dflash_model": "DFlashModel"})
    siblings = dict.fromkeys(["..quant_aware_conversion", ".hf_spec_configs"])
    export = _alone("nvidia-modelopt", "modelopt.torch.export.plugins.hf_spec_export", **siblings)
    mask_of = trainer.HFDFlashModel._build_generate_swa_mask
    return drafter.DFlashModule, mask_of, export.DFlashExporter


def _lilicorr():
    return _modelopt("modeling_lilicorr", **{".modeling_dflash": "DFlashModule"})


def lilicorr_head(spec):
    sizes = {k.removeprefix("lilicorr_"): v for k, v in vars(spec.kind).items() if "conv" not in k}
    return _lilicorr().LiLiCorrHead(
        model_hidden_size=spec.hidden_size,
        block_size=spec.block_size,
        rms_norm_eps=spec.norm_eps,
        **sizes,
    )


def lilicorr_trainer(head, backbone, target):
    """ModelOpt's trainer with its default loss, given the target's logits as `taught`."""
    siblings = {
        ".hf_dflash": "HFDFlashModel",
        "..dflash.conversion": None,
        ".modeling_lilicorr": None,
    }
    with mock.patch("unittest.mock.Mock.__call__", lambda *_, **__: lambda cls: cls):
        theirs = _modelopt("hf_lilicorr", **siblings)
    module = SimpleNamespace(lilicorr=head, fc=backbone.fc, hidden_norm=backbone.hidden_norm)
    trainer = SimpleNamespace(
        dflash_module=module,
        dflash_lilicorr_w_ce=0.25,
        dflash_lilicorr_w_pen=0.25,
        dflash_lilicorr_w_margin=0.0,
        dflash_lilicorr_w_cal=0.0,
        _base_model_embeddings=lambda ids: F.embedding(ids, target.get_input_embeddings().weight),
        _candidate_target_logits=lambda candidate_ids, base_outputs, **_: (
            base_outputs.taught.gather(2, candidate_ids)
        ),
    )
    for holder, owner, names in (
        (
            module,
            _lilicorr().LiLiCorrModule,
            ("project_target_hidden", "build_anchor_rows", "score_lattice"),
        ),
        (
            trainer,
            theirs.HFLiLiCorrModel,
            ("_compute_lilicorr_loss", "_distractor_penalty", "_lattice_metrics"),
        ),
    ):
        for name in names:
            setattr(holder, name, functools.partial(getattr(owner, name), holder))
    return trainer
