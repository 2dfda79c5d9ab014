"""This module loads a target's config, tokenizer and weights, and gives clear errors."""

import copy
import functools
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import orjson
import torch
import transformers

from asyncdflash.base.errors import InputError, first_line
from asyncdflash.base.progress import phase
from asyncdflash.config import TargetConfig
from asyncdflash.model.target import hub_kernels
from asyncdflash.model.target.spanning import device_map, devices_of


def dtype_for(target: TargetConfig, device: torch.device) -> torch.dtype:
    """Return the dtype that the target runs in. `auto` is bfloat16 on a GPU, or else float32."""
    if target.dtype != "auto":
        return getattr(torch, target.dtype)
    return torch.bfloat16 if device.type == "cuda" else torch.float32


def load_model_config(target: TargetConfig) -> Any:
    """Load the target's config. Unless its code is trusted, the config asks for no hub kernels."""
    with _loading(target, "config.json") as options:
        config = transformers.AutoConfig.from_pretrained(**options)
    if not target.trust_remote_code:
        hub_kernels.keep_local(config, target.model)
    return config


def load_tokenizer(target: TargetConfig) -> Any:
    """Load the target's tokenizer."""
    with _loading(target, "tokenizer") as options:
        tokenizer = transformers.AutoTokenizer.from_pretrained(**options)
        # With no tokenizer files, transformers returns an empty tokenizer and no error.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise FileNotFoundError("it has no tokenizer.json")
        return tokenizer


def load_model(target: TargetConfig, place: str | torch.device, depth: int | None = None) -> Any:
    """Load the whole frozen model, on a device or over several (`cuda:0+cuda:1`).

    Over several, the layers from `depth` on take no memory, and are slow to run.
    """
    config, devices = load_model_config(target), devices_of(str(place))
    dtype = dtype_for(target, torch.device(devices[0]))
    placement: dict[str, Any] = {"device_map": {"": devices[0]}}
    scratch = None
    if devices[0] != "cpu":
        hub_kernels.note_missing_fla(config)
    if len(devices) > 1:
        outline = empty_model(config, torch.device("meta"), dtype, target.trust_remote_code)
        # Quantisers refuse to leave layers unloaded.
        depth = None if getattr(config, "quantization_config", None) else depth
        scratch = tempfile.TemporaryDirectory()
        placement = {
            "device_map": device_map(outline, devices, depth),
            "offload_folder": scratch.name,
        }
    with _loading(target, "weights") as options:
        model, found = auto_class(config).from_pretrained(
            **options,
            **placement,
            config=config,
            dtype=dtype,
            output_loading_info=True,
            use_kernels=False,
        )
    if scratch:
        weakref.finalize(model, scratch.cleanup)
    if missing := sorted(found["missing_keys"]):
        # transformers would leave them random, and the drafter would learn from noise.
        raise InputError(
            f"the weights of {target.model} lack {len(missing)} tensors, such as {missing[0]}; "
            "save the whole model with save_pretrained, after merging any adapter"
        )
    return _frozen(model, *map(torch.device, devices))


def empty_model(config: Any, device: torch.device, dtype: torch.dtype, trusted: bool) -> Any:
    """Build the model's structure from its config alone. Its weights are whatever memory held."""
    from transformers.initialization import no_init_weights

    try:
        with device, no_init_weights():
            model = auto_class(config).from_config(
                copy.deepcopy(config), dtype=dtype, trust_remote_code=trusted
            )
    except ValueError as error:
        raise InputError(
            f"target.model: transformers has no language-model head for {config.model_type} "
            f"({first_line(error)})"
        ) from error
    model.tie_weights()
    return _frozen(model, device)


def _frozen(model: Any, *devices: torch.device) -> Any:
    for device in (device for device in devices if device.type == "cuda"):
        # transformers loads on threads of its own, and so not on the caller's stream.
        torch.cuda.synchronize(device)
        # cuDNN's attention builds a plan for each new length, and ours keep changing.
        torch.backends.cuda.enable_cudnn_sdp(False)
    return model.eval().requires_grad_(False)


def weight_files(target: TargetConfig) -> list[Path]:
    """Return the files that hold the weights, which are downloaded if they are not here yet."""
    with (
        _loading(target, "weights") as options,
        phase("finding the weights", unit="files") as found,
    ):
        find = functools.partial(
            transformers.utils.cached_file, options["pretrained_model_name_or_path"]
        )
        for name in ("model.safetensors", "pytorch_model.bin"):
            with suppress(OSError):
                if whole := find(name):
                    return [Path(whole)]
            try:
                index = Path(find(f"{name}.index.json"))
            except (OSError, TypeError):
                continue
            shards = sorted(set(orjson.loads(index.read_bytes())["weight_map"].values()))
            paths = []
            for shard in shards:
                paths.append(Path(find(shard)))
                found.advance(note=f"of {len(shards)}")
            return paths
        raise FileNotFoundError("it has no model.safetensors")


def auto_class(config: Any) -> Any:
    """Return the transformers class that gives this config a language-model head."""
    wrapped = config.get_text_config() is not config
    if wrapped and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


@contextmanager
def _loading(target: TargetConfig, part: str) -> Iterator[dict[str, Any]]:
    """Yield the arguments of `from_pretrained`, and turn its failure into an `InputError`."""
    if not target.model:
        raise InputError("no target: pass --target MODEL, or set target.model in the config")
    folder = Path(target.model).expanduser()
    looks_local = target.model.startswith((".", "/", "~")) or target.model.count("/") > 1
    if (looks_local or folder.exists()) and not (folder / "config.json").is_file():
        raise InputError(
            f"target.model: {folder / 'config.json'} does not exist; name a hub model, or the "
            "folder that save_pretrained wrote (merge an adapter into its base first)"
        )
    try:
        yield {
            "pretrained_model_name_or_path": str(folder) if folder.is_dir() else target.model,
            "trust_remote_code": target.trust_remote_code,
        }
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{target.model} needs to run its own code; if you trust it, "
                "pass --set target.trust_remote_code=true"
            ) from error
        raise InputError(
            f"target.model: cannot load the {part} of {target.model} ({first_line(error)}); "
            "check the name or the folder"
        ) from error
