"""A target sees images as transformers' own processor, forward pass and `generate` show them."""

import io

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from asyncdflash.config import GenerateConfig, load_config
from asyncdflash.data.read.images import are_images, in_parts
from asyncdflash.data.read.reader import read_conversations
from asyncdflash.errors import InputError
from asyncdflash.generate.batched import complete
from asyncdflash.generate.speculative import Draft, speculate
from asyncdflash.model.target.features import Tap, Target, decoder_layers
from asyncdflash.model.target.pretrained import load_model, load_template, with_images
from tests.model.drafter.parts import random_weights, spec_for
from tests.pictures import SEEING, asking, png, save_seeing_target
from tests.runs import write_rows

LAYERS = [0, 2]
# The second is the first with another picture, and the fourth has none.
ASKED = [
    ("What is this?", [png(0)]),
    ("What is this?", [png(1)]),
    ("Compare these two pictures with care.", [png(2, (96, 32)), png(3)]),
    ("There is no picture here, and so this question has to be a long one.", []),
    ("And this?", [png(4, (32, 80))]),
]


class Case:
    def __init__(self, folder, family):
        save_seeing_target(folder, family)
        data = write_rows(folder / "d.jsonl", [{"messages": [asking(t, *p)]} for t, p in ASKED])
        flags = {"target.model": str(folder), "data.paths": [str(data)]}
        self.config, self.folder = with_images(load_config(flags=flags)), folder
        template = load_template(self.config)
        self.chats = [one.messages for one in read_conversations(self.config.data, None)]
        self.prompts = [template.prompt(chat) for chat in self.chats]
        self.processor = template.dialect.sight._processor
        self.theirs = transformers.AutoModelForImageTextToText.from_pretrained(folder).eval()

    def inputs(self, number):
        """What a user of transformers would give the model."""
        chat = [in_parts(one, lambda _: {"type": "image"}) for one in self.chats[number]]
        text = self.processor.tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, tokenize=False
        )
        pictures = [Image.open(io.BytesIO(one)) for one in ASKED[number][1]]
        shown = {"images": [pictures]} if pictures else {}
        return self.processor(text=[text], return_tensors="pt", add_special_tokens=False, **shown)

    @torch.no_grad()
    def features(self, number):
        """What enters the layer after each tapped one, which is what a server gives a drafter."""
        layers, seen = decoder_layers(self.theirs), []
        hooks = [
            layers[index + 1].register_forward_pre_hook(lambda _, given: seen.append(given[0][0]))
            for index in LAYERS
        ]
        self.theirs(**self.inputs(number), use_cache=False)
        for hook in hooks:
            hook.remove()
        return torch.cat(seen, 1)


@pytest.fixture(scope="module", params=SEEING)
def case(request, tmp_path_factory):
    try:
        return Case(tmp_path_factory.mktemp(request.param), request.param)
    except InputError as error:
        if "pip install torchvision" in str(error) and transformers.__version__.startswith("5.17"):
            pytest.skip(str(error))
        raise


def test_the_tokens_are_the_processors_and_tell_the_images_apart(case):
    for number, prompt in enumerate(case.prompts):
        theirs, shown = case.inputs(number)["input_ids"][0].numpy(), are_images(prompt)
        assert np.array_equal(theirs == case.theirs.config.image_token_id, shown)
        assert np.array_equal(theirs[~shown], np.array(prompt)[~shown])
    assert len(case.prompts[0]) == len(case.prompts[1]) and case.prompts[0] != case.prompts[1]


def test_features_equal_transformers_and_nothing_leaks_in_a_shared_batch(case):
    target = Target(load_model(case.config.target, "cpu"), LAYERS, images=True)
    order = [3, 0, 1, 3, 2, 4]
    found = target.features([np.array(case.prompts[n], np.int32) for n in order], int)
    for number, ours in zip(order, found, strict=True):
        torch.testing.assert_close(ours, case.features(number), atol=1e-4, rtol=1e-4)
    assert (found[1][-1] - found[2][-1]).abs().max() > 1e-2  # The picture reaches the last token.


def test_a_target_that_spans_devices_sees_images_too(case):
    target = Target(load_model(case.config.target, "cpu+cpu", depth=3), LAYERS, images=True)
    (found,) = target.features([np.array(case.prompts[2], np.int32)], int)
    torch.testing.assert_close(found, case.features(2), atol=1e-4, rtol=1e-4)


def test_batched_and_speculative_answers_are_those_of_transformers(case):
    model, options = load_model(case.config.target, "cpu"), GenerateConfig(max_new_tokens=12)
    theirs = [
        case.theirs.generate(
            **case.inputs(n), max_new_tokens=12, do_sample=False, eos_token_id=[-1]
        )[0, -12:].tolist()
        for n in range(len(ASKED))
    ]
    kept, tap = {}, Tap(model, LAYERS)

    def keep(number, _, features):
        kept[number] = features

    assert complete(model, case.prompts, [], options, [0] * 5, tap=tap, on_features=keep) == theirs
    tap.close()
    for number, prompt in enumerate(case.prompts):
        expected = case.features(number)
        torch.testing.assert_close(kept[number][: len(prompt)], expected, atol=1e-3, rtol=1e-3)

    spec = spec_for(model.config, target_layers=LAYERS)
    tables = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    for prompt, answer in zip(case.prompts, theirs, strict=True):
        draft = Draft(spec, random_weights(spec), *tables)
        assert speculate(model, draft, prompt, [], options, 0).tokens == answer
