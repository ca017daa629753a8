"""The operations that carry a state from step to step."""

import numpy as np
import pytest
import torch

from tests.worker.backends.ops.harness import NUM_SLOTS, NUM_STATE_SLOTS, randn
from tokenbus_worker.backends.interface import DeltaNetParams, ScanParams

STEPS = [[19, 1, 2, 35], [1, 1, 1, 1], [2, 5, 1], [1]]  # each sequence's number of tokens in each step


def stale_states(*state_shape):
    """What earlier sequences have left, which a sequence that begins must ignore. The second sequence's is NaN."""
    states = randn(NUM_STATE_SLOTS, *state_shape)
    states[NUM_SLOTS - 1] = torch.nan
    return states


@pytest.mark.parametrize(("kernel_size", "num_channels", "has_bias"), [(4, 141, False), (3, 16, True), (2, 7, False)])
def test_causal_conv1d_continues_across_steps(
    assert_matches_reference, tested, reference, kernel_size, num_channels, has_bias
):
    weight = randn(kernel_size, num_channels)
    bias = randn(num_channels) if has_bias else None
    initial_states = stale_states(kernel_size - 1, num_channels)
    states = {on: on.to_device(initial_states) for on in (tested, reference)}

    def causal_conv1d(on):
        batch = on.batch(num_computed_tokens, num_scheduled_tokens)
        out = on.backend.causal_conv1d(batch, on.activations(x), on.to_device(weight), on.to_device(bias), states[on])
        return out, states[on].flatten(1)

    steps = [[35, 1], [1, 1], [2, 5]] if tested.is_interpreted else STEPS
    num_computed_tokens = np.zeros(NUM_SLOTS, int)
    for num_scheduled_tokens in steps:
        x = randn(sum(num_scheduled_tokens), num_channels)
        assert_matches_reference(causal_conv1d)
        num_computed_tokens[: len(num_scheduled_tokens)] += num_scheduled_tokens


@pytest.mark.parametrize(
    ("num_key_heads", "num_value_heads", "key_dim", "value_dim"), [(2, 4, 12, 10), (1, 1, 128, 24), (1, 1, 8, 70)]
)
def test_gated_delta_rule_continues_across_steps(
    assert_matches_reference, tested, reference, num_key_heads, num_value_heads, key_dim, value_dim
):
    decay_rates = torch.rand(num_value_heads)
    dt_bias = randn(num_value_heads)
    initial_states = stale_states(num_value_heads, key_dim, value_dim)
    states = {on: on.to_device(initial_states) for on in (tested, reference)}

    def gated_delta_rule(on):
        batch = on.batch(num_computed_tokens, num_scheduled_tokens)
        params = DeltaNetParams(num_key_heads, decay_rates=on.to_device(decay_rates), dt_bias=on.to_device(dt_bias))
        device_gates = on.activations(gates, margin=1)
        out = on.backend.gated_delta_rule(batch, on.activations(qkv), device_gates, params, states[on])
        assert out.is_contiguous()
        return out, states[on].flatten(1)

    steps = [[3, 1], [1, 2]] if tested.is_interpreted else STEPS
    num_computed_tokens = np.zeros(NUM_SLOTS, int)
    for num_scheduled_tokens in steps:
        num_tokens = sum(num_scheduled_tokens)
        qkv = randn(num_tokens, 2 * num_key_heads * key_dim + num_value_heads * value_dim)
        gates = randn(num_tokens, 2 * num_value_heads)
        gates[2:3, -1] = 100  # exp overflows here, though softplus does not
        assert_matches_reference(gated_delta_rule)
        num_computed_tokens[: len(num_scheduled_tokens)] += num_scheduled_tokens


@pytest.mark.parametrize(("num_heads", "state_dim", "head_dim"), [(3, 12, 10), (1, 128, 70)])
def test_selective_scan_continues_across_steps(
    assert_matches_reference, tested, reference, num_heads, state_dim, head_dim
):
    params = [torch.rand(num_heads), randn(num_heads), randn(num_heads)]
    initial_states = stale_states(num_heads, state_dim, head_dim)
    states = {on: on.to_device(initial_states) for on in (tested, reference)}

    def selective_scan(on):
        batch = on.batch(num_computed_tokens, num_scheduled_tokens)
        device_params = ScanParams(*map(on.to_device, params))
        out = on.backend.selective_scan(batch, on.activations(xbc), on.activations(dt, 1), device_params, states[on])
        assert out.is_contiguous()
        return out, states[on].flatten(1)

    steps = [[3, 1], [1, 2]] if tested.is_interpreted else STEPS
    num_computed_tokens = np.zeros(NUM_SLOTS, int)
    for num_scheduled_tokens in steps:
        xbc = randn(sum(num_scheduled_tokens), num_heads * head_dim + 2 * state_dim)
        dt = randn(len(xbc), num_heads)
        assert_matches_reference(selective_scan)
        num_computed_tokens[: len(num_scheduled_tokens)] += num_scheduled_tokens


@pytest.mark.parametrize("repeats_keys", [False, True])
def test_gated_delta_rule_on_sequences_of_several_chunks(assert_matches_reference, tested, reference, repeats_keys):
    """Equal keys that hardly decay are the worst case for the chunked form's inverse."""
    key_dim = 24
    value_dim = 20
    decay_rates = torch.tensor([0.001, 0.5])
    initial_states = stale_states(2, key_dim, value_dim)
    qkv = randn(152, 2 * key_dim + 2 * value_dim)
    gates = randn(len(qkv), 4)
    if repeats_keys:
        qkv[:, : 2 * key_dim] = qkv[0, :key_dim].repeat(2)
        gates[:, :2] = 5

    def gated_delta_rule(on):
        states = on.to_device(initial_states)
        batch = on.batch(num_computed_tokens=[7, 0, 3], num_scheduled_tokens=[133, 17, 2])
        params = DeltaNetParams(1, decay_rates=on.to_device(decay_rates), dt_bias=on.to_device(torch.zeros(2)))
        out = on.backend.gated_delta_rule(batch, on.activations(qkv), on.activations(gates), params, states)
        return out, states.flatten(1)

    # With equal keys, a chunk's rounded deltas all but cancel in the sum.
    extra_tolerance = 8 * torch.finfo(tested.backend.dtype).eps if repeats_keys else 0
    assert_matches_reference(gated_delta_rule, extra_tolerance)
