"""Check a drafter's names against SGLang's source, which is parsed and never run.

SGLang has no DFlash on a CPU, and it skips a tensor with an unknown name without a word.
"""

import ast
import json
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from zipfile import ZipFile

from safetensors import safe_open

# The class that holds the tensors under each prefix.
OWNERS = {
    "": "DFlashDraftModel",
    "layers.{}.": "DFlashDecoderLayer",
    "layers.{}.self_attn.": "DFlashAttention",
    "layers.{}.mlp.": "DFlashMLP",
}
DFLASH2_OWNERS = {
    "layers.{}.attention_conv.": "DFlashGroupedConv",
    "layers.{}.mlp_conv.": "DFlashGroupedConv",
    "candidate_selector.": "CandidateSelector",
}
# Keys that are for transformers or for other loaders.
NOT_FOR_SGLANG = {
    *("asyncdflash", "dtype", "model_type", "tie_word_embeddings", "use_sliding_window"),
    *("rope_theta", "rope_parameters", "input_embedding_scale"),
}


def assignments(tree: ast.AST) -> Iterator[tuple[ast.expr, ast.expr]]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign):
            yield node.targets[0], node.value


def modules(owner: ast.ClassDef) -> set[str]:
    """The tensors of the linear layers, norms and bare parameters that a class builds."""
    [init] = [node for node in owner.body if getattr(node, "name", "") == "__init__"]
    return {
        target.attr + ("" if ast.unparse(value.func) == "nn.Parameter" else ".weight")
        for target, value in assignments(init)
        if isinstance(target, ast.Attribute)
        and isinstance(value, ast.Call)
        and ast.unparse(value.func).endswith(("Linear", "norm_cls", "_proj", "nn.Parameter"))
        and target.attr != "attention_sink_bias"  # built only if the config asks for it
    }


def expected_tensors(model: ast.Module, layers: int, owners: dict[str, str]) -> set[str]:
    classes = {node.name: node for node in model.body if isinstance(node, ast.ClassDef)}
    [fused] = [
        ast.literal_eval(value)
        for target, value in assignments(classes[OWNERS[""]])
        if ast.unparse(target) == "stacked_params_mapping"
    ]
    return {
        f"{prefix.format(layer)}{name}"
        for prefix, owner in owners.items()
        for module in modules(classes[owner])
        for name in [f"{part}.weight" for whole, part, _ in fused if f"{whole}.weight" == module]
        or [module]
        for layer in range(layers)
    }


def words(tree: ast.AST) -> set[str]:
    """A key is read either as an attribute or by a string."""
    nodes = list(ast.walk(tree))
    attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    return attributes | {node.value for node in nodes if isinstance(node, ast.Constant)}


def main(work: Path, wheel: Path) -> None:
    job = json.loads((work / "job.json").read_text())
    config = json.loads(Path(job["drafter"], "config.json").read_text())
    tensors = set(safe_open(Path(job["drafter"], "model.safetensors"), "numpy").keys())
    with ZipFile(wheel) as archive:
        model, settings, options = (
            ast.parse(archive.read(f"sglang/srt/{name}.py"))
            for name in ("models/dflash", "speculative/dflash_utils", "arg_groups/field_order")
        )
    owners = OWNERS | (DFLASH2_OWNERS if "selector_rank" in config["dflash_config"] else {})
    expected = expected_tensors(model, config["num_hidden_layers"], owners)
    [entries] = [value for name, value in assignments(model) if ast.unparse(name) == "EntryClass"]
    keys = {*config, *config["dflash_config"]} - NOT_FOR_SGLANG
    flags = [word for word in shlex.split(job["commands"]["SGLang"]) if word.startswith("--")]
    faults = {
        "has no architecture": set(config["architectures"]) - set(map(ast.unparse, entries.elts)),
        "would skip the tensors": tensors - expected,
        "also needs the tensors": expected - tensors,
        "never names the keys": keys - words(model) - words(settings),
        "has no flags": {f for f in flags if f[2:].replace("-", "_") not in words(options)},
    }
    if lines := [f"FAILED: SGLang {what} {sorted(v)}" for what, v in faults.items() if v]:
        sys.exit("\n".join(lines))
    print(
        f"SGLang ({wheel.name.split('-')[1]}, not run): its source names all {len(tensors)} "
        f"tensors, {len(keys)} config keys and {len(flags)} flags"
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
