"""References for the routers."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..interface import Picks, Routing, SigmoidRouting


def route(logits: Tensor, routing: Routing) -> Picks:
    ranked = logits[:, : routing.experts].float().softmax(-1).sort(dim=-1, descending=True, stable=True)
    weights, ids = ranked.values[:, : routing.top_k], ranked.indices[:, : routing.top_k]
    if routing.renormalize:
        weights = weights / weights.sum(-1, keepdim=True)
    if routing.scales is not None:
        weights = weights * routing.scales[ids]
    if routing.shared:
        ids = F.pad(ids, (0, 1), value=routing.experts)
        weights = torch.cat((weights, logits[:, routing.experts, None].float().sigmoid()), dim=1)
    return Picks(ids.int(), weights)


def route_by_sigmoid(logits: Tensor, routing: SigmoidRouting) -> Picks:
    experts = len(routing.bias)
    odds = logits[:, :experts].float().sigmoid()
    scores = (odds + routing.bias).unflatten(1, (routing.groups, -1))
    if routing.top_groups < routing.groups:
        groups = scores.topk(2).values.sum(-1).argsort(dim=-1, descending=True, stable=True)
        scores[torch.arange(len(scores))[:, None], groups[:, routing.top_groups :]] = -torch.inf
    ids = scores.flatten(1).argsort(dim=-1, descending=True, stable=True)[:, : routing.top_k]
    weights = odds.gather(1, ids)
    if routing.renormalize:
        weights /= weights.sum(-1, keepdim=True) + 1e-20
    weights *= routing.scale
    if routing.shared:
        ids, weights = F.pad(ids, (0, 1), value=experts), F.pad(weights, (0, 1), value=1)
    return Picks(ids.int(), weights)
