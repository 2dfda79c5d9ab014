import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from asyncdflash.model.drafter.loss import Head, cross_entropy, fold_tile


@given(
    slots=st.integers(1, 9),
    vocabulary=st.integers(2, 70),
    tile=st.integers(1, 80),
    multiplier=st.sampled_from([1.0, 0.0625, 3.0]),
    cap=st.sampled_from([None, 2.0]),
    size=st.sampled_from([0.1, 30.0]),
)
def test_equals_cross_entropy_on_full_logits(slots, vocabulary, tile, multiplier, cap, size):
    torch.manual_seed(slots)
    hidden = (torch.randn(slots, 8) * size).requires_grad_()
    head, labels = torch.randn(vocabulary, 8), torch.randint(vocabulary, (slots,))
    logits = hidden.double() @ head.double().T * multiplier
    expected = F.cross_entropy(
        cap * (logits / cap).tanh() if cap else logits, labels, reduction="none"
    )
    expected.sum().backward()

    count = min(3, vocabulary - 1)
    scored = cross_entropy(hidden, labels, Head(head, multiplier, cap), tile, fold_tile, count)
    others = logits.scatter(1, labels[:, None], -torch.inf).topk(count).indices

    torch.testing.assert_close(scored.losses, expected.float(), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(scored.gradient, hidden.grad, atol=1e-3, rtol=1e-4)
    assert torch.equal(scored.candidates[:, 1:].sort().values, others.sort().values)


def test_bf16_keeps_the_small_gradient_of_a_nearly_sure_prediction():
    torch.manual_seed(0)
    head, labels = F.normalize(torch.randn(300, 64)).bfloat16(), torch.arange(20)
    hidden = (head[labels] * 16).float().requires_grad_()
    loss = F.cross_entropy(hidden.double() @ head.double().T, labels, reduction="none")
    loss.sum().backward()
    assert loss.max() < 1e-3

    gradient = cross_entropy(hidden.bfloat16(), labels, Head(head), 128, fold_tile).gradient

    assert (gradient - hidden.grad).norm() < 0.03 * hidden.grad.norm()


@pytest.mark.parametrize("vocabulary", [1_000, 20_000])
def test_the_largest_tensor_made_does_not_grow_with_the_vocabulary(vocabulary):
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **(options or {}))
            sizes.extend(
                x.numel() for x in (result if isinstance(result, tuple | list) else [result])
            )
            return result

    hidden, head = torch.randn(50, 8), Head(torch.randn(vocabulary, 8))
    with Watch():
        cross_entropy(hidden, torch.zeros(50, dtype=torch.long), head, 200, fold_tile, 15)
    assert max(sizes) == 50 * 200
