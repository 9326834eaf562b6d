"""Rounds a matrix and packs it as each maker does. test_makers.py holds these to the makers' own libraries.

A packer takes a weight [N, K], and returns its tensors by the last part of their names, and their values.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F

FP8 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


class Integers(NamedTuple):
    codes: torch.Tensor  # [N, K], unsigned
    scales: torch.Tensor  # [N, groups]
    zeros: torch.Tensor
    groups: torch.Tensor  # [K]

    @property
    def values(self):
        return (self.codes - self.zeros[:, self.groups]) * self.scales.float()[:, self.groups]


def integers(weight, group=64, bits=4, zeros=True, seed=None, dtype=torch.float16):
    """A seed shuffles the groups, as act-order does."""
    columns, top = weight.shape[1], 2**bits - 1
    groups = torch.arange(columns) // (group or columns)
    if seed is not None:
        groups = groups[torch.randperm(columns, generator=torch.Generator().manual_seed(seed))]
    pieces = [weight[:, groups == n] for n in range(int(groups.max()) + 1)]
    low, high = (torch.stack([end(piece, 1) for piece in pieces], 1) for end in (torch.amin, torch.amax))
    scales = ((high - low if zeros else 2 * torch.maximum(high, -low)) / top).to(dtype)
    points = (-low / scales).round().clamp(0, top) if zeros else torch.full_like(low, 2 ** (bits - 1))
    codes = (weight / scales[:, groups] + points[:, groups]).round().clamp(0, top)
    return Integers(codes.long(), scales, points.long(), groups)


def words(codes, bits=4, order=None):
    """Along the last axis."""
    fields = F.pad(codes, (0, -codes.shape[1] % (32 // bits))).unflatten(1, (-1, 32 // bits))
    return ((fields if order is None else fields[..., order]) << torch.arange(0, 32, bits)).sum(-1).int()


def awq(weight, **settings):
    q, order = integers(weight, **settings), [0, 2, 4, 6, 1, 3, 5, 7]
    tensors = {"qweight": words(q.codes.T, 4, order), "qzeros": words(q.zeros.T, 4, order)}
    return tensors | {"scales": q.scales.T}, q.values


def gptq(weight, bits=4, version=1, **settings):
    q = integers(weight, bits=bits, **settings)
    zeros = words(q.zeros.T, bits) - (version == 1) * words(torch.ones(1, 32 // bits).long(), bits)
    tensors = {"qweight": words(q.codes, bits).T, "qzeros": zeros, "scales": q.scales.T}
    return tensors | {"g_idx": q.groups.int()}, q.values


def compressed(weight, bits=4, zeros=False, seed=None, **settings):
    q = integers(weight, bits=bits, zeros=zeros, seed=seed, dtype=torch.bfloat16, **settings)
    tensors = {"weight_packed": words(q.codes, bits), "weight_scale": q.scales}
    tensors |= {"weight_zero_point": words(q.zeros.T, bits).T} if zeros else {}
    tensors |= {} if seed is None else {"weight_g_idx": q.groups.int()}
    return tensors | {"weight_shape": torch.tensor(weight.shape)}, q.values


def _fp4(weight, scales):
    spread = scales.repeat_interleave(weight.shape[1] // scales.shape[1], 1)
    codes = ((weight / spread).abs()[..., None] - E2M1[:8]).abs().argmin(-1) + 8 * (weight < 0)
    return (codes[:, 0::2] + 16 * codes[:, 1::2]).byte(), E2M1[codes] * spread


def modelopt_nvfp4(weight):
    overall = weight.abs().max() / (6 * 448)
    scales = (weight.unflatten(1, (-1, 16)).abs().amax(-1) / (6 * overall)).to(FP8)
    octets, values = _fp4(weight, scales.float() * overall)
    tensors = {"weight": octets, "weight_scale": scales, "weight_scale_2": overall}
    return tensors | {"input_scale": torch.tensor(0.1)}, values


def compressed_nvfp4(weight):
    own, values = modelopt_nvfp4(weight)
    tensors = {"weight_packed": own["weight"], "weight_scale": own["weight_scale"]}
    return tensors | {
        "weight_global_scale": 1 / own["weight_scale_2"][None],
        "input_global_scale": torch.ones(1),
    }, values


def compressed_mxfp4(weight):
    exponents = (weight.unflatten(1, (-1, 32)).abs().amax(-1) / 6).log2().ceil()
    octets, values = _fp4(weight, 2**exponents)
    return {"weight_packed": octets, "weight_scale": (exponents + 127).byte()}, values


def stacked_mxfp4(experts):
    """From [E, N, K]."""
    own, values = compressed_mxfp4(experts.flatten(0, 1))
    blocks = own["weight_packed"].view(*experts.shape[:2], -1, 16)
    return {"blocks": blocks, "scales": own["weight_scale"].view(blocks.shape[:3])}, values.view(
        experts.shape
    )


def fp8(weight, block=(128, 128), leaf="weight_scale_inv", dtype=torch.float32):
    """A block larger than the weight gives one scale for each row, or for all."""
    bands = [band.split(block[1], dim=1) for band in weight.split(block[0])]
    scales = torch.tensor([[tile.abs().max() / 440 for tile in band] for band in bands])
    stored = (scales.log2().ceil() + 127).byte() if dtype == torch.uint8 else scales.to(dtype)
    scales = 2.0 ** (stored.float() - 127) if dtype == torch.uint8 else stored.float()
    rows, columns = (torch.arange(size) // step for size, step in zip(weight.shape, block, strict=True))
    codes = (weight / scales[rows][:, columns]).to(FP8)
    tensors = {"weight": codes, leaf: stored.squeeze() if stored.numel() == 1 and block[0] > 128 else stored}
    return tensors | {"input_scale": torch.tensor(0.1)}, codes.float() * scales[rows][:, columns]
