"""Pictures that are drawn here, and tiny random targets that take them."""

import base64
import io
import json
import random

import torch
import transformers
from PIL import Image, ImageDraw

from tests.targets import FAMILIES, HYBRID, SIZES, tiny_tokenizer

COLOURS = ("red", "green", "blue", "yellow", "purple", "orange")
SHAPES = ("circle", "square", "triangle")
SEEING = ("qwen3_vl", "qwen3_5", "gemma4", "gemma3", "idefics3")
_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m['role'] }}\n"
    "{% if m['content'] is string %}{{ m['content'] }}{% else %}{% for p in m['content'] %}"
    "{{ p['text'] if p['type'] == 'text' else 'IMAGE' }}{% endfor %}{% endif %}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def draw(seed, size=(64, 64)):
    """A coloured shape on white, with its colour and its shape."""
    rng, image = random.Random(seed), Image.new("RGB", size, "white")
    colour, shape, side = rng.choice(COLOURS), rng.choice(SHAPES), min(size) * rng.uniform(0.4, 0.8)
    x, y = (rng.uniform(0, one - side) for one in size)
    pen, box = ImageDraw.Draw(image), (x, y, x + side, y + side)
    if shape == "triangle":
        pen.polygon([(x + side / 2, y), (x, y + side), box[2:]], colour)
    else:
        (pen.ellipse if shape == "circle" else pen.rectangle)(box, colour)
    return image, colour, shape


def png(seed, size=(64, 64)):
    draw(seed, size)[0].save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def url(content):
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"


def asking(text, *contents):
    """A user's message in OpenAI's form, with its images first."""
    parts = [{"type": "image_url", "image_url": {"url": url(one)}} for one in contents]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}]}


def _tokenizer(placeholder, **tokens):
    tokenizer = tiny_tokenizer(_TEMPLATE.replace("IMAGE", placeholder))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend_tokenizer,
        eos_token="<|end|>",
        pad_token="<|pad|>",
        chat_template=tokenizer.chat_template,
        extra_special_tokens=tokens,
    )


def _qwen(family, text):
    names = {"image": "image_pad", "video": "video_pad"}
    names |= {name: name for name in ("vision_start", "vision_end")}
    tokens = {f"{key}_token": f"<|{name}|>" for key, name in names.items()}
    tokenizer = _tokenizer("<|vision_start|><|image_pad|><|vision_end|>", **tokens)
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    text = (HYBRID if family == "qwen3_5" else {"rope_parameters": rope}) | text
    tower = {"depth": 2, "hidden_size": 64, "intermediate_size": 16, "num_heads": 2}
    tower |= {"patch_size": 8, "out_hidden_size": text["hidden_size"], "initializer_range": 0.2}
    tower |= {"deepstack_visual_indexes": [0, 1]} if family == "qwen3_vl" else {}
    ids = {f"{key}_id": tokenizer.convert_tokens_to_ids(token) for key, token in tokens.items()}
    sizes = {"patch_size": 8, "size": {"shortest_edge": 32 * 32, "longest_edge": 96 * 96}}
    sizes |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    files = {"image_processor": {"image_processor_type": "Qwen2VLImageProcessor", **sizes}}
    files["video_processor"] = {"video_processor_type": "Qwen3VLVideoProcessor", "patch_size": 8}
    return tokenizer, {"text_config": text, "vision_config": tower, **ids}, "Qwen3VL", files


def _gemma(family, text):
    names = ("image", "boi", "eoi", "audio", "boa", "eoa")
    tokenizer = _tokenizer("<|image|>", **{f"{name}_token": f"<|{name}|>" for name in names})
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|video|>"]})
    text = FAMILIES["gemma4_text"] | {"use_bidirectional_attention": "vision"} | text
    text["vocab_size_per_layer_input"] = text["vocab_size"]
    tower = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "head_dim": 8}
    tower |= {"num_attention_heads": 2, "num_key_value_heads": 2, "patch_size": 4}
    ids = {f"{n}_token_id": tokenizer.convert_tokens_to_ids(f"<|{n}|>") for n in (*names, "video")}
    sizes = {"patch_size": 4, "max_soft_tokens": 70}
    files = {
        "image_processor": {"image_processor_type": "Gemma4ImageProcessor", **sizes},
        "video_processor": {"video_processor_type": "Gemma4VideoProcessor"},
        "feature_extractor": {"feature_extractor_type": "Gemma4AudioFeatureExtractor"},
    }
    return tokenizer, {"text_config": text, "vision_config": tower, **ids}, "Gemma4", files


def _gemma3(family, text):
    tokens = {f"{name}_token": f"<|{name}|>" for name in ("image", "boi", "eoi")}
    tokenizer = _tokenizer("<|boi|>", **tokens)
    tower = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16}
    tower |= {"num_attention_heads": 2, "patch_size": 8, "image_size": 32}
    config = {"text_config": text, "vision_config": tower, "mm_tokens_per_image": 4}
    config |= {f"{key}_index": tokenizer.convert_tokens_to_ids(one) for key, one in tokens.items()}
    sizes = {"size": {"height": 32, "width": 32}}
    files = {"image_processor": {"image_processor_type": "Gemma3ImageProcessor", **sizes}}
    return tokenizer, config, "Gemma3", files | {"image_seq_length": 4}


def _idefics(family, text):
    tokenizer = _tokenizer("<image>")
    tokenizer.add_special_tokens(
        {
            "additional_special_tokens": [
                "<fake_token_around_image>",
                "<image>",
                "<end_of_utterance>",
            ]
        }
    )
    tower = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16}
    tower |= {"num_attention_heads": 2, "patch_size": 8, "image_size": 32}
    config = {"text_config": text | {"model_type": "llama"}, "vision_config": tower}
    config |= {"image_token_id": tokenizer.convert_tokens_to_ids("<image>"), "pad_token_id": 0}
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    files = {"image_processor": {"image_processor_type": "Idefics3ImageProcessor", **sizes}}
    return tokenizer, config, "Idefics3", files | {"image_seq_len": 4}


def save_seeing_target(folder, family, **changes):
    """A tiny random target of one of `SEEING`, with its processor's files."""
    build = {"gemma4": _gemma, "gemma3": _gemma3, "idefics3": _idefics}.get(family, _qwen)
    tokenizer, values, processor, files = build(family, SIZES | {"vocab_size": 272} | changes)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **values)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for name, weight in model.named_parameters():
        if "mm_input_projection" in name:  # Gemma 3's starts at zero, which would show nothing.
            torch.nn.init.normal_(weight)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    files |= {"processor_class": f"{processor}Processor"}
    (folder / "processor_config.json").write_text(json.dumps(files))
    return folder
