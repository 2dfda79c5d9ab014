"""Rotary position angles, with the frequencies that transformers gives a Qwen3 model."""

import torch
from torch import Tensor

from asyncdflash.model.drafter.spec import DrafterSpec


class Rope:
    """Gives the angles by which queries and keys are turned at each position."""

    def __init__(self, spec: DrafterSpec, device: torch.device) -> None:
        self.gain = 1.0
        if spec.rope["rope_type"] == "default":
            exponents = torch.arange(0, spec.head_dim, 2) / spec.head_dim
            frequencies = 1.0 / spec.rope["rope_theta"] ** exponents
        else:
            from transformers import Qwen3Config
            from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

            config = Qwen3Config(
                head_dim=spec.head_dim,
                max_position_embeddings=spec.max_positions,
                rope_parameters=dict(spec.rope),
            )
            frequencies, self.gain = ROPE_INIT_FUNCTIONS[spec.rope["rope_type"]](config)
        self.frequencies: Tensor = frequencies.to(device)

    def __call__(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """positions [rows] -> cos and sin [rows, 1, D], as `norm_and_rotate` takes them."""
        angles = positions[:, None, None] * self.frequencies
        cos, sin = angles.cos() * self.gain, angles.sin() * self.gain
        return torch.cat((cos, cos), -1), torch.cat((-sin, sin), -1)
