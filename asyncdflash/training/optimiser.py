"""AdamW or Muon on float32 master weights, shared out between the replicas by whole tensors.

Each replica owns some tensors: it sums their gradients from all replicas in a fixed order, updates
them, and the others copy the result. So the optimiser's memory is divided, not repeated.
"""

import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from asyncdflash.config import TrainConfig
from asyncdflash.data.steps import Sample
from asyncdflash.model.transfer import TargetOutput
from asyncdflash.outputs.checkpoint import FEATURE_SCALE
from asyncdflash.training.replica import Replica

PARTS = ("weights", "first_moments", "second_moments")

MOMENTUM = 0.85  # Muon's
_ITERATIONS = 5
# Keller Jordan's quintic, which takes singular values to about 1 in few iterations.
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.7750, 2.0315


def share_tensors(shapes: Mapping[str, tuple[int, ...]], owners: int) -> list[list[str]]:
    """The names that each owner gets, balanced by size."""
    shares: list[list[str]] = [[] for _ in range(owners)]
    for name in sorted(shapes, key=lambda name: -math.prod(shapes[name])):
        min(shares, key=lambda share: sum(math.prod(shapes[held]) for held in share)).append(name)
    return shares


class Shard:
    """One replica with its part of the optimiser. Its methods are a drafter worker's jobs."""

    def __init__(
        self,
        replica: Replica,
        shares: Sequence[Sequence[str]],
        index: int,
        train: TrainConfig,
        sum_across_processes: Callable[[Tensor], None],
    ) -> None:
        """The shard of replica `index`, which owns the tensors named in `shares[index]`."""
        self.replica, self._index, self._weight_decay = replica, index, train.weight_decay
        self.names = names = shares[index]
        self._sum_across_processes = sum_across_processes
        self.shares = [replica.join_gradients(share) for share in shares]
        # The owned weights again, end to end, so that each other replica takes them in one copy.
        owned = [replica.weights[name] for name in names] if len(shares) > 1 else []
        self._sizes = [weight.numel() for weight in owned]
        self._outbox = replica.feature_scale.new_empty(sum(self._sizes))
        # In float32 the masters are the replica's own weights, not a copy.
        self._masters = {name: replica.weights[name].detach().float() for name in names}
        # Muon and weight decay are for linear maps, which a table of tokens is not.
        tables = replica.spec.kind.tables
        matrices = [name for name in names if self._masters[name].ndim == 2 and name not in tables]
        self._by_muon = matrices if train.optimizer == "muon" else []
        self._muon_rows = train.muon_rows
        decayed = [name for name in matrices if name not in self._by_muon]
        rest = [name for name in names if name not in matrices]
        self._by_adamw = [(train.weight_decay, decayed), (0.0, rest)]
        if not train.weight_decay:
            self._by_adamw = [(0.0, decayed + rest)]  # One call then serves for all.
        first = {name: torch.zeros_like(master) for name, master in self._masters.items()}
        second = {
            name: torch.zeros_like(first[name]) for name in names if name not in self._by_muon
        }
        self._parts = dict(zip(PARTS, (self._masters, first, second), strict=True))

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """Load tensors named `part/name`, as in a checkpoint. Absent moments stay zero."""
        self.replica.assign({name: state[f"weights/{name}"] for name in self.replica.weights})
        self.replica.feature_scale.copy_(state[FEATURE_SCALE])
        for key, tensor in self._named().items():
            if key in state:
                tensor.copy_(state[key])
        self._fill_outbox()

    def snapshot(self) -> dict[str, Tensor]:
        """A copy on the host of the weights and moments that this shard owns."""
        return {key: tensor.to("cpu", copy=True) for key, tensor in self._named().items()}

    def learn(self, samples: Sequence[Sample], outputs: Sequence[TargetOutput]) -> None:
        """Add one micro-batch's loss and gradients to the replica's."""
        self.replica.learn(samples, outputs)

    def reduce(self, shards: Sequence["Shard"]) -> tuple[float, float]:
        """Add the owned gradients of these shards, and of the other processes, to this one's.

        Returns this replica's loss, and the squared norm of the sum.
        """
        replica, total = self.replica, self.shares[self._index]
        for other in self._others(shards):
            total += other.shares[self._index].to(replica.device)
        self._sum_across_processes(total)
        norm = torch.nn.utils.get_total_norm([replica.gradients[name] for name in self.names])
        loss, norm = torch.stack((replica.loss, norm.to(replica.loss))).tolist()
        return loss, norm * norm

    def update(self, number: int, rate: float, gradient_scale: float) -> None:
        """Apply the `number`-th update, counting from 1."""
        device = self.replica.device
        for name in self._by_muon:
            master = self._masters[name]
            if self._weight_decay:
                master.mul_(1 - rate * self._weight_decay)
            gradient = self.replica.gradients[name].mul_(gradient_scale)
            momentum = self._parts[PARTS[1]][name]
            dtype, rows = self.replica.weights[name].dtype, self._muon_rows or len(master)
            muon(master, gradient, momentum, rate, dtype, rows)
        for weight_decay, names in self._by_adamw:
            masters, first, second = ([self._parts[part][name] for name in names] for part in PARTS)
            adamw(
                masters,
                [self.replica.gradients[name] for name in names],
                first,
                second,
                [],
                list(torch.full((len(names),), number - 1.0, device=device).unbind()),
                fused=True,
                # The fused kernel divides by this on its way through the gradients.
                grad_scale=torch.full((), 1 / gradient_scale, device=device),
                amsgrad=False,
                beta1=0.9,
                beta2=0.95,
                lr=rate,
                weight_decay=weight_decay,
                eps=1e-8,
                maximize=False,
            )
        self.replica.assign(self._masters)
        self._fill_outbox()

    def refresh(self, shards: Sequence["Shard"]) -> None:
        """Take the other owners' new weights, and start the next step's sums."""
        weights = self.replica.weights
        for other in self._others(shards):
            parts = other._outbox.to(self.replica.device).split(other._sizes)
            pairs = zip(other.names, parts, strict=True)
            self.replica.assign({name: part.view_as(weights[name]) for name, part in pairs})
        self.replica.clear()

    def _fill_outbox(self) -> None:
        if self._sizes:
            owned = [self.replica.weights[name].detach().view(-1) for name in self.names]
            torch.cat(owned, out=self._outbox)

    def _others(self, shards: Sequence["Shard"]) -> list["Shard"]:
        """The other shards, starting at the next, so that the GPUs do not all read from one."""
        return [*shards[self._index + 1 :], *shards[: self._index]]

    def _named(self) -> dict[str, Tensor]:
        return {
            f"{part}/{name}": tensor
            for part, tensors in self._parts.items()
            for name, tensor in tensors.items()
        }


def muon(
    weight: Tensor, gradient: Tensor, momentum: Tensor, rate: float, dtype: torch.dtype, rows: int
) -> None:
    """Update `weight` and `momentum` in place, and use up the `gradient`.

    The step is of AdamW's size, so one rate serves. So many `rows` are made orthogonal together,
    at a cost that grows with their number. `torch.optim.Muon` is the same rule, but it always
    iterates in bf16, which most CPUs emulate.
    """
    momentum.lerp_(gradient, 1 - MOMENTUM)
    ahead, rows = gradient.lerp_(momentum, MOMENTUM), min(rows, len(weight))
    whole = len(weight) - len(weight) % rows
    for part, direction in zip(weight.split(whole), ahead.split(whole), strict=True):
        shape = -1, min(rows, len(part)), part.shape[1]
        part, direction = part.view(shape), direction.view(shape)
        if shape[1] > shape[2]:
            part, direction = part.mT, direction.mT
        size = -rate * 0.2 * max(shape) ** 0.5
        if dtype == torch.float32:
            part.baddbmm_(_whitening(direction @ direction.mT), direction, alpha=size)
        else:
            part.add_(_orthogonal(direction, dtype), alpha=size)


def _orthogonal(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Take the singular values of each of x [count, rows, columns] to about 1."""
    x = (x / torch.linalg.matrix_norm(x, keepdim=True).clamp(min=1e-7)).to(dtype)
    for _ in range(_ITERATIONS):
        x = torch.baddbmm(x, _higher_terms(x @ x.mT), x, beta=_LINEAR)
    return x


def _whitening(gram: Tensor) -> Tensor:
    """The matrix that does to x what `_orthogonal` does, from x's small Gram matrix alone.

    That reads x twice and not ten times, but bfloat16 is too coarse for it.
    """
    square = gram.diagonal(0, 1, 2).sum(1).clamp(min=1e-14)[:, None, None]
    one = torch.eye(gram.shape[1], device=gram.device)
    gram, product = gram / square, one * square.rsqrt()
    for _ in range(_ITERATIONS):
        turn = _higher_terms(gram) + _LINEAR * one
        gram, product = turn @ gram @ turn, turn @ product
    return product


def _higher_terms(gram: Tensor) -> Tensor:
    return torch.baddbmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC)
