"""Each mixer's chunked form against its own recurrence, and what its replaced function refuses."""

import pytest
import torch

from aotc.errors import BuildError
from aotc.layers.recurrent import RecurrentLayer
from aotc.layers.table import find_layer

TOKENS = 141


def arguments(kind, fading):
    """Random arguments, with decays down to `-fading` for each token."""
    torch.manual_seed(0)

    def rows(*shape):
        return torch.randn(TOKENS, *shape)

    def decay(*shape):
        return -fading * torch.rand(TOKENS, *shape) ** 4

    return {
        "selective_scan": (rows(4, 3), decay(4), rows(2, 5), rows(2, 5)),
        "channel_scan": (rows(6), -decay(6), rows(5), rows(5), -torch.rand(6, 5)),
        "gated_delta": (rows(2, 5), rows(2, 5), rows(4, 3), decay(4), 2 * rows(4).sigmoid()),
        "channel_delta": (rows(4, 5), rows(4, 5), rows(4, 3), decay(4, 5), rows(4).sigmoid()),
    }[kind]


@pytest.mark.parametrize("fading", [0.05, 40])
@pytest.mark.parametrize("kind", ["selective_scan", "channel_scan", "gated_delta", "channel_delta"])
def test_a_prompt_in_blocks_equals_one_token_at_a_time(kind, fading):
    layer, args = find_layer(kind), arguments(kind, fading)
    state = torch.randn_like(layer.initial_state(*args))
    expected = RecurrentLayer.prefill(layer, state.clone(), *args)
    torch.testing.assert_close(layer.prefill(state, *args), expected, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize(
    ("batch", "options", "reason"),
    [(2, {}, "2 sequences"), (1, {"dilation": 3}, "dilated"), (1, {"seq_idx": torch.zeros(1, 7)}, "seq_idx")],
)
def test_a_call_that_the_operator_would_get_wrong_is_refused(batch, options, reason):
    convolve = find_layer("causal_conv").functions()["causal_conv1d_fn"]
    with pytest.raises(BuildError, match=reason):
        convolve(torch.zeros(batch, 4, 7), torch.zeros(4, 3), **options)
