"""Check a drafter's names against the source of SGLang and of vLLM, which is parsed and never run.

SGLang has no DFlash on a CPU, and vLLM has only the plain kind there. Both may skip a tensor or a
key with an unknown name without a word.
"""

import ast
import json
import re
import shlex
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path

from safetensors import safe_open

# The class that holds the tensors under each prefix, in SGLang and in vLLM.
BACKBONE = {
    "": ("DFlashDraftModel", "DFlashQwen3Model"),
    "layers.N.": ("DFlashDecoderLayer", "DFlashQwen3DecoderLayer"),
    "layers.N.self_attn.": ("DFlashAttention", "DFlashQwen3Attention"),
    "layers.N.mlp.": ("DFlashMLP", "Qwen2MLP"),
}
# The same for the parts that a config key asks for.
PARTS = {
    "conv_kernel_size": {
        "layers.N.attention_conv.": ("DFlashGroupedConv",) * 2,
        "layers.N.mlp_conv.": ("DFlashGroupedConv",) * 2,
    },
    "selector_rank": {"candidate_selector.": ("CandidateSelector",) * 2},
    "markov_rank": {"markov_head.": ("VanillaMarkov", "DSparkMarkovHead")},
    "enable_confidence_head": {"confidence_head.": ("DSparkConfidenceHead",) * 2},
    "lilicorr_hidden_size": {
        "lilicorr.": ("LiLiCorrHead",) * 2,
        "lilicorr.feature_mlp.": ("LiLiCorrMLP", "NemotronHMLP"),
        "lilicorr.layers.N.": ("LiLiCorrLayer",) * 2,
        "lilicorr.layers.N.attn.": ("LiLiCorrLatticeAttention",) * 2,
        "lilicorr.layers.N.mlp.": ("LiLiCorrMLP", "NemotronHMLP"),
    },
}
# What a class builds only for other drafters, or fills from the target.
NOT_OURS = {"attention_sink_bias", "mask_embedding", "own_lm_head"}
# Keys that are for transformers or for other loaders.
FOR_OTHERS = {
    *("asyncdflash", "dtype", "model_type", "tie_word_embeddings", "use_sliding_window"),
    *("rope_theta", "rope_parameters", "input_embedding_scale"),
}
NOT_FOR_VLLM = {"num_target_layers", "projector_type"}
SGLANG_FILES = (
    *("models/dflash", "models/dspark", "models/lilicorr", "speculative/dflash_utils"),
    *("speculative/lilicorr_utils", "speculative/dspark_components/dspark_config"),
)
VLLM_MODELS = ("qwen3_dflash", "qwen3_dflash2", "qwen3_dspark", "lilicorr", "qwen2", "nemotron_h")
VLLM_FILES = (
    *(f"model_executor/models/{name}" for name in VLLM_MODELS),
    *(f"v1/worker/gpu/spec_decode/{kind}/speculator" for kind in ("dflash", "dflash2", "dspark")),
    *("config/speculative", "v1/worker/gpu/spec_decode/eagle/eagle3_utils"),
)


def parsed(root: Path | zipfile.Path, *names: str) -> ast.Module:
    trees = (ast.parse((root / f"{name}.py").read_text("utf-8")) for name in names)
    return ast.Module([node for tree in trees for node in tree.body], [])


def assignments(tree: ast.AST) -> Iterator[tuple[ast.expr, ast.expr]]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign):
            yield node.targets[0], node.value


def tensors_of(owner: ast.ClassDef) -> dict[str, bool]:
    """The tensors of the layers and parameters that a class builds, and whether it always does."""
    [init] = [node for node in owner.body if getattr(node, "name", "") == "__init__"]
    found = {}
    for target, value in assignments(init):
        always = not isinstance(value, ast.IfExp)
        for call in [value] if always else [value.body, value.orelse]:
            if not (isinstance(target, ast.Attribute) and isinstance(call, ast.Call)):
                continue
            name, built = target.attr, ast.unparse(call.func)
            bias = next((ast.unparse(k.value) for k in call.keywords if k.arg == "bias"), "True")
            if name in NOT_OURS:
                continue
            if built.endswith("nn.Parameter"):
                found[name] = always
            elif built.endswith(("Linear", "Norm", "norm_cls", "_proj", "nn.Embedding", "LMHead")):
                found[f"{name}.weight"] = always
            if built.endswith(("Linear", "LayerNorm")) and bias != "False":
                found[f"{name}.bias"] = always and bias == "True"
    return found


def loaded(source: ast.Module, owners: dict[str, str], fused: dict[str, str]) -> dict[str, bool]:
    """Every tensor that these classes take. `fused` gives the whole that a part is loaded into."""
    classes = {node.name: node for node in source.body if isinstance(node, ast.ClassDef)}
    return {
        prefix + name: always
        for prefix, owner in owners.items()
        for whole, always in tensors_of(classes[owner]).items()
        for name in [whole.replace(into, part) for part, into in fused.items() if into in whole]
        or [whole]
    }


def words(tree: ast.AST) -> set[str]:
    """A key is read as an attribute, by a string, or as a prefix and a field's name."""
    nodes = list(ast.walk(tree))
    found = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    found |= {node.value for node in nodes if isinstance(node, ast.Constant)}
    return found | ({f"lilicorr_{word}" for word in found} if "lilicorr_" in found else set())


def sglang(wheel: Path, command: str) -> tuple[ast.Module, dict[str, str], set[str], set[str]]:
    """Its loaders' source, its fused layers, its architectures, and the flags that it lacks."""
    root = zipfile.Path(wheel, "sglang/srt/")
    source, options = parsed(root, *SGLANG_FILES), words(parsed(root, "arg_groups/field_order"))
    values = [(ast.unparse(name), value) for name, value in assignments(source)]
    stacked = next(ast.literal_eval(v) for name, v in values if name == "stacked_params_mapping")
    entries = {ast.unparse(one) for name, v in values if name == "EntryClass" for one in v.elts}
    flags = {word for word in shlex.split(command) if word.startswith("--")}
    unknown = {flag for flag in flags if flag[2:].replace("-", "_") not in options}
    return source, {part: whole for whole, part, _ in stacked}, entries, unknown


def vllm(packages: Path, command: str) -> tuple[ast.Module, dict[str, str], set[str], set[str]]:
    """The same for vLLM, whose options are the keys and the method of `--speculative-config`."""
    root = packages / "vllm"
    source = parsed(root, *VLLM_FILES)
    keywords = (node for node in ast.walk(parsed(root, VLLM_FILES[0])) if type(node) is ast.keyword)
    stacked = next(ast.literal_eval(k.value) for k in keywords if k.arg == "orig_to_new_stacked")
    fused = {part[1:]: whole[1:] for part, (whole, _) in stacked.items()}
    given = shlex.split(command)
    options = json.loads(given[given.index("--speculative-config") + 1])
    unknown = {*options, options["method"]} - words(parsed(root, "config/speculative"))
    return source, fused, words(parsed(root, "model_executor/models/registry")), unknown


def main(work: Path, wheel: Path, packages: Path) -> None:
    job = json.loads((work / "job.json").read_text())
    config = json.loads(Path(job["drafter"], "config.json").read_text())
    config |= config["dflash_config"]
    names = safe_open(Path(job["drafter"], "model.safetensors"), "numpy").keys()
    tensors = {re.sub(r"\.\d+\.", ".N.", name) for name in names}
    owners = BACKBONE | {k: v for key in PARTS if config.get(key) for k, v in PARTS[key].items()}
    servers = ("SGLang", sglang, wheel, set()), ("vLLM", vllm, packages, NOT_FOR_VLLM)
    lines = []
    for column, (server, read, place, unread) in enumerate(servers):
        source, fused, architectures, unknown = read(place, job["commands"][server])
        expected = loaded(source, {prefix: pair[column] for prefix, pair in owners.items()}, fused)
        keys = config.keys() - FOR_OTHERS - unread
        faults = {
            "has no architecture": set(config["architectures"]) - architectures,
            "would skip the tensors": tensors - expected.keys(),
            "also needs the tensors": {name for name in expected if expected[name]} - tensors,
            "never names the keys": keys - words(source),
            "has no options": unknown,
        }
        failed = [f"FAILED: {server} {what} {sorted(v)}" for what, v in faults.items() if v]
        if not failed:
            print(
                f"{server}'s source names all {len(names)} tensors, {len(keys)} config keys and "
                "the command's options"
            )
        lines += failed
    if lines:
        sys.exit("\n".join(lines))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
