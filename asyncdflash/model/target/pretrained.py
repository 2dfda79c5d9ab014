"""This module loads a target's config, tokenizer, chat template and weights."""

import copy
import inspect
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
import transformers

from asyncdflash.config import Config, TargetConfig
from asyncdflash.data.chat.template import ChatTemplate
from asyncdflash.errors import InputError, first_line
from asyncdflash.model.target import quantised
from asyncdflash.model.target.adapter import Adapter
from asyncdflash.model.target.features import decoder_layers
from asyncdflash.model.target.sight import Sight
from asyncdflash.model.target.source import (
    Source,
    Sources,
    files_of,
    locate,
    require_whole,
    stored_tensors,
    utf8_folder,
)
from asyncdflash.model.target.span import device_map, devices_of
from asyncdflash.progress import phase

C = TypeVar("C", bound=Config)

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


def dtype_for(target: TargetConfig, device: torch.device) -> torch.dtype:
    """Return the dtype that the target runs in, with `auto` and `fastest` settled for a device."""
    if target.dtype not in ("auto", "fastest"):
        return getattr(torch, target.dtype)
    amx = target.dtype == "fastest" and torch.cpu.get_capabilities().get("amx_bf16")
    return torch.bfloat16 if device.type == "cuda" or amx else torch.float32


def load_model_config(target: TargetConfig) -> Any:
    """Load the target's config. An adapter's is its base's, with any tokens that it adds."""
    found = locate(target)
    config = _base_config(target, found.base)
    if found.adapter and (rows := Adapter(found.adapter).vocab_size):
        config.get_text_config().vocab_size = rows
    return config


def _base_config(target: TargetConfig, base: Source) -> Any:
    """Unless the target's code is trusted, the config asks for no hub kernels."""
    with _loading(target, base, "config.json") as options:
        config = transformers.AutoConfig.from_pretrained(**options)
    quantised.recognise(config, base)
    if not target.trust_remote_code:
        quantised.keep_local(config, base.name)
    return config


def load_tokenizer(target: TargetConfig) -> Any:
    """Load the tokenizer and the chat template, each from the adapter if it has one."""
    found = locate(target)
    adapter, extra = found.adapter, {}
    source = adapter if adapter and adapter.first_of(*_TOKENIZER_FILES) else found.base
    if source is adapter:  # The base's family decides the tokenizer's class.
        extra["config"] = _base_config(target, found.base)
    try:
        with _loading(target, source, "tokenizer") as options:
            tokenizer = transformers.AutoTokenizer.from_pretrained(**options, **extra)
    except InputError:
        if source.first_of(*_TOKENIZER_FILES, "tokenizer_config.json"):
            raise
        source.fetch("tokenizer_config.json")  # This says so if the model is gated or offline.
        tokenizer = None
    # With no tokenizer files, transformers may also return an empty tokenizer and no error.
    if tokenizer is None or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(
            f"target.model: {source.name} has no tokenizer, as a trainer's checkpoint often has "
            "not. Copy tokenizer.json, tokenizer_config.json and any chat_template.jinja into it, "
            "from the model that was fine-tuned"
        )
    tokenizer.name_or_path = source.name
    for holder in filter(None, (adapter, found.base)):
        if template := (holder is source and tokenizer.chat_template) or _template_in(holder):
            tokenizer.chat_template = template
            break
    return tokenizer


def _template_in(source: Source) -> Any:
    """Return a source's chat template. A multimodal model may keep it only for its processor."""
    if path := source.first_of("chat_template.jinja"):
        return path.read_text(encoding="utf-8")
    files = ("tokenizer_config.json", "chat_template.json")
    template = next(filter(None, (source.json(file).get("chat_template") for file in files)), None)
    if isinstance(template, list):
        return {one["name"]: one["template"] for one in template}
    return template


def load_template(config: Config, today: date | None = None) -> ChatTemplate:
    """Load the target's chat template as a run uses it. `today` is the day that the run began."""
    model_config = load_model_config(config.target)
    size = getattr(model_config.get_text_config(), "vocab_size", None)
    tokenizer, sight = load_tokenizer(config.target), sight_of(config.target, model_config)
    return ChatTemplate(tokenizer, config.data.thinking, today, vocab_size=size, sight=sight)


def with_images(config: C, model_config: Any = None) -> C:
    """Fill in `data.images`, which is true for a target that takes images."""
    sees = _takes_images(config.target, model_config or load_model_config(config.target))
    if config.data.images and not sees:
        raise InputError(
            f"data.images is true, but {config.target.model} takes no images; unset it"
        )
    return config.with_defaults(data={"images": True}) if sees else config


def _takes_images(target: TargetConfig, config: Any) -> bool:
    has_tower = all(getattr(config, key, None) for key in ("vision_config", "image_token_id"))
    return has_tower and _loader(locate(target), config) is transformers.AutoModelForImageTextToText


def sight_of(target: TargetConfig, config: Any) -> Sight | None:
    """Return what shows images to a target that takes them."""
    if not _takes_images(target, config):
        return None
    return Sight(partial(_load_processor, target, config), config.image_token_id)


def _load_processor(target: TargetConfig, config: Any) -> Any:
    """Load the processor, from the adapter if it has one."""
    # By its short name, transformers 5.17 would ask for torchvision, which it does not need.
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    found = locate(target)
    holders = (
        one for one in (found.adapter, found.base) if one and one.first_of(*_PROCESSOR_FILES)
    )
    if not (source := next(holders, None)):
        raise InputError(
            f"target.model: {found.base.name} has no {_PROCESSOR_FILES[1]}, which images need. "
            "Copy it from the model that was fine-tuned, or use the text alone with "
            "--set data.images=false"
        )
    with _loading(target, source, "processor") as options:
        try:
            whole = transformers.PROCESSOR_MAPPING[type(config)]
            own = AutoImageProcessor.from_pretrained(**options)
        except (ImportError, ValueError) as error:
            if "torchvision" not in f"{error} {error.__cause__}":
                raise
            raise InputError(
                f"the images of {source.name} need torchvision with this transformers; "
                "run `pip install torchvision`, or upgrade transformers"
            ) from None
        taken = inspect.signature(whole.__init__).parameters
        values = {key: one for key, one in source.json(_PROCESSOR_FILES[0]).items() if key in taken}
        values |= dict.fromkeys(whole.get_attributes()) | {"tokenizer": load_tokenizer(target)}
        values["image_processor"] = own
        # Its parts for video and audio are left out, since they would need torchvision.
        lenient = {"check_argument_for_proper_class": lambda *_: None}
        return type(whole.__name__, (whole,), lenient)(**values)


def require_libraries(target: TargetConfig, config: Any) -> None:
    """Refuse weights that transformers cannot read, or only with an extra that is not installed."""
    found = locate(target)
    quantised.require_readable(config)
    quantised.require_library(config, found.base.name)
    if found.adapter:
        Adapter(found.adapter).require_peft()


def load_model(
    target: TargetConfig,
    place: str | torch.device,
    depth: int | None = None,
    expand: bool = False,
    extras: bool = False,
) -> Any:
    """Load the whole frozen model, on a device or over several (`cuda:0+cuda:1`).

    Over several, the layers from `depth` on take no memory, and are slow to run. With `expand`, no
    layer stays quantised. With `extras`, tensors that the model does not take are passed over.
    """
    found, devices = locate(target), devices_of(str(place))
    config, first = _base_config(target, found.base), torch.device(devices[0])
    require_libraries(target, config)
    on_gpu, dtype = first.type == "cuda", dtype_for(target, first)
    quantised.expand_for(config, torch.cuda.get_device_capability(first) if on_gpu else (0, 0))
    packed = quantised.stays_packed(config)
    placement: dict[str, Any] = {"device_map": {"": devices[0]}}
    scratch = None
    if on_gpu:
        quantised.note_missing_fla(config)
    if len(devices) > 1:
        outline = _outline(target, found, config)
        # Neither a quantiser nor an adapter can leave layers unloaded.
        depth = None if quantised.settings_of(config) or found.adapter else depth
        scratch = tempfile.TemporaryDirectory()
        placement = {
            "device_map": device_map(outline, decoder_layers(outline), devices, depth),
            "offload_folder": scratch.name,
        }
    model = _load_base(target, found, config, placement | {"dtype": dtype}, extras)
    with _loading(target, found.named, "weights"):
        quantised.unpack(model, packed)
        if packed and expand:
            model, packed = model.dequantize(dtype), False
            vars(model).pop("_weight_conversions", None)  # Or transformers 5.17 cannot save it.
        if found.adapter:
            model = Adapter(found.adapter).apply(model, merge=not packed)
            model.generation_config = _generation(found.adapter) or model.generation_config
    if packed:
        quantised.expand_tables(model, dtype)
    model.sight = sight_of(target, config)
    if scratch:
        weakref.finalize(model, scratch.cleanup)
    return _frozen(model, *map(torch.device, devices))


def _load_base(
    target: TargetConfig, found: Sources, config: Any, how: dict[str, Any], extras: bool
) -> Any:
    """Load the whole model's weights, and refuse them unless every tensor found its place."""
    base, settings = found.base, quantised.settings_of(config)
    paths, loader = files_of(base), _loader(found, config)
    require_whole(base.name, quantised.unscaled(stored_tensors(paths)), (), config)
    with _loading(target, base, "weights") as options:
        if settings.get("quant_method") == "fp8" and settings.get("dequantize"):
            loader = type(_outline(target, found, config))
            options = {
                "pretrained_model_name_or_path": None,
                "state_dict": quantised.fp8_tensors(paths, config),
                "generation_config": _generation(base),
            }
        model, report = loader.from_pretrained(
            **options, **how, config=config, output_loading_info=True, use_kernels=False
        )
    require_whole(
        base.name, report["missing_keys"], () if extras else report["unexpected_keys"], config
    )
    return model


def _loader(found: Sources, config: Any) -> Any:
    """An adapter that was trained on a multimodal base's text model fits only that."""
    if found.adapter and Adapter(found.adapter).is_of_the_text_model:
        return transformers.AutoModelForCausalLM
    return auto_class(config)


def _outline(target: TargetConfig, found: Sources, config: Any) -> Any:
    with torch.device("meta"):
        model = _loader(found, config).from_config(
            copy.deepcopy(config), trust_remote_code=target.trust_remote_code
        )
    model.tie_weights()
    return model


def _generation(source: Source) -> Any:
    values = source.json("generation_config.json")
    return transformers.GenerationConfig.from_dict(values) if values else None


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
    found = locate(target)
    with phase("finding the weights", unit="files") as progress:
        paths = files_of(found.base, progress.advance)
        return [*paths, Adapter(found.adapter).file] if found.adapter else paths


def auto_class(config: Any) -> Any:
    """Return the transformers class that gives this config a language-model head."""
    wrapped = config.get_text_config() is not config
    if wrapped and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


@contextmanager
def _loading(target: TargetConfig, source: Source, part: str) -> Iterator[dict[str, Any]]:
    """Yield the arguments of `from_pretrained`, and turn its failure into an `InputError`."""
    try:
        with utf8_folder(source.name) as name:
            yield {
                "pretrained_model_name_or_path": name,
                "revision": source.revision,
                "trust_remote_code": target.trust_remote_code,
            }
    except (torch.OutOfMemoryError, MemoryError, InputError):
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{source.name} needs to run its own code; if you trust it, "
                "pass --set target.trust_remote_code=true"
            ) from error
        raise InputError(
            f"target.model: cannot load the {part} of {source.name} ({first_line(error)}); "
            "check the name or the folder"
        ) from error
