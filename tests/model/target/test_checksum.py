"""Saved runs hold these fingerprints, so their values must never change."""

import pytest
import safetensors.torch
import torch

from asyncdflash.config import load_config
from asyncdflash.errors import InputError
from asyncdflash.model.target.checksum import weights_checksum
from asyncdflash.outputs.migration import sampled_weights

# One tensor is longer than a chunk of the checksum, and one is shorter than a sample of the digest.
TENSORS = {"long": torch.arange(2**20 + 5, dtype=torch.int32), "short": torch.ones(3)}
CONTENT = safetensors.torch.save(TENSORS)


def config_with(folder, name, content):
    (folder / "config.json").write_text("{}")
    (folder / name).write_bytes(content)
    return load_config(flags={"target.model": str(folder)})


@pytest.mark.parametrize(
    ("name", "content", "checksum", "digest"),
    [
        ("model.safetensors", CONTENT, "96eb0292b2d5bb17", "bd054e13a10b9cda"),
        ("pytorch_model.bin", bytes(range(251)) * 20_000, "479397a9802093e7", "656e1da9c5250858"),
    ],
    ids=["safetensors", "bin"],
)
def test_the_fingerprints_keep_their_values(tmp_path, name, content, checksum, digest):
    config = config_with(tmp_path, name, content)
    assert (weights_checksum(config), sampled_weights(config.target)) == (checksum, digest)


@pytest.mark.parametrize("length", [0, 5, 30, -1])
def test_a_file_that_is_cut_short_is_refused(tmp_path, length):
    config = config_with(tmp_path, "model.safetensors", CONTENT[:length])
    with pytest.raises(InputError, match="is damaged; fetch it again"):
        weights_checksum(config)
