"""The routers against their references."""

from dataclasses import replace

import pytest
import torch
from slotline.server.kernels import reference
from slotline.server.kernels.interface import Routing, SigmoidRouting

from .conftest import exact


def assert_same_picks(picks, expected, experts):
    """The last token is NaN, as a graph's padding may be."""
    assert picks.ids[:-1].tolist() == expected.ids.tolist()
    torch.testing.assert_close(picks.weights[:-1].cpu(), expected.weights)
    assert len(set(picks.ids[-1].tolist()) & set(range(experts))) == picks.ids.shape[1]


def padded_logits(target, experts):
    logits = target.random(9, experts + 3)
    logits[0], logits[-1] = 0.5, torch.nan
    return logits


@pytest.mark.parametrize(
    ("experts", "groups", "top_groups", "renormalize"), [(15, 3, 2, True), (7, 1, 1, False)]
)
def test_sigmoid_router(gpu, target, experts, groups, top_groups, renormalize):
    logits, bias = padded_logits(target, experts), torch.randn(experts).mul(0.2).round(decimals=1) - 0.7
    routing = SigmoidRouting(bias, 3, groups, top_groups, renormalize, 1.3, shared=True)
    picks = gpu.route_by_sigmoid(logits, replace(routing, bias=bias.to(target.device)))
    assert_same_picks(picks, reference.route_by_sigmoid(exact(logits[:-1]), routing), experts + 1)


def test_softmax_router_with_a_scale_for_each_expert(gpu, target):
    logits, routing = padded_logits(target, 7), Routing(7, 3, renormalize=True, scales=torch.rand(7))
    picks = gpu.route(logits, replace(routing, scales=routing.scales.to(target.device)))
    assert_same_picks(picks, reference.route(exact(logits[:-1]), routing), 7)
