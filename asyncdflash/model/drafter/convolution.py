"""Short convolutions, which let each slot read the hidden state of the slot before it."""

from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from asyncdflash.model.drafter.layers import MLP, Attention, Keys, Layer, Places
from asyncdflash.model.drafter.spec import DrafterSpec


def convolve(x: Tensor, computed: Tensor, slots: Tensor, base: Tensor) -> Tensor:
    """A causal convolution along each block of x [rows, H], whose slots are [rows].

    A tap's weight is base [taps, H] plus computed [rows, taps, groups of channels].
    """
    x = x.unflatten(1, (computed.shape[2], -1))
    base = base.unflatten(1, x.shape[1:])
    out = (base[0] + computed[:, 0, :, None]) * x
    for back in range(1, len(base)):
        inside = (slots >= back)[:, None, None]
        out = out + (base[back] + computed[:, back, :, None]) * x.roll(back, 0) * inside
    return out.flatten(1)


class ConvolvedLayer(Layer):
    """A layer with a convolution before and after both its attention and its MLP."""

    mixes_slots = True
    extra_activations = (8, 18)

    def __call__(
        self, x: Tensor, places: Places, attention: Attention, keys: Keys, **_: object
    ) -> Tensor:
        """x [rows, H] -> [rows, H]."""
        kernels, convolved = self.kernels, self.kernels.by_slot(convolve, 3)

        def attend(rows: Tensor) -> Tensor:
            q, k, v = (self.project(name, rows) for name in "qkv")
            attended = self.attend(q, k, v, places, attention, keys)
            return F.linear(attended, self.weight("self_attn.o_proj"))

        def mlp(rows: Tensor) -> Tensor:
            return kernels.mlp(rows, *map(self.weight, MLP))

        parts: tuple[tuple[str, str, Callable[[Tensor], Tensor]], ...] = (
            ("input_layernorm", "attention_conv", attend),
            ("post_attention_layernorm", "mlp_conv", mlp),
        )
        for norm, conv, part in parts:
            normed = kernels.rms_norm(x, self.weight(norm), self.spec.norm_eps)
            # These are copies, since a graph is guarded on where in its storage an input starts.
            before, after = map(torch.clone, self.weights[f"{conv}.base_kernel"].unbind())
            computed = F.linear(normed, self.weight(f"{conv}.kernel_projection"))
            computed = computed.unflatten(1, (2, len(before), -1))
            out = part(convolved(normed, computed[:, 0], places.slots, before))
            x = x + convolved(out, computed[:, 1], places.slots, after)
        return x


def shapes(spec: DrafterSpec, taps: int, group_size: int) -> dict[str, tuple[int, ...]]:
    """The tensors of two pairs of convolutions for each layer."""
    hidden = spec.hidden_size
    found: dict[str, tuple[int, ...]] = {}
    for index in range(spec.layers):
        for conv in (f"layers.{index}.attention_conv", f"layers.{index}.mlp_conv"):
            found[f"{conv}.base_kernel"] = (2, taps, hidden)
            found[f"{conv}.kernel_projection.weight"] = (2 * taps * (hidden // group_size), hidden)
    return found


def pass_on(weights: Mapping[str, Tensor]) -> None:
    """Make convolutions whose weights are zero pass their input on."""
    for name, weight in weights.items():
        if name.endswith("base_kernel"):
            weight[:, 0] = 1.0


def look_nearby(weights: Mapping[str, Tensor]) -> None:
    """Let each part's first convolution take some of the slot before."""
    for name, weight in weights.items():
        if name.endswith("base_kernel"):
            weight[0, 1] = 0.5
