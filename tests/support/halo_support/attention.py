"""Seeded inputs that are hard on 8-bit attention, and its oracle. All are [batch, tokens, ...]."""

import torch

KINDS = (
    "gaussian",
    "keys with a large mean",
    "keys with outlying channels",
    "keys with outlying channels and a large mean",
    "queries and keys with outlying channels",
    "outlying keys",
    "scattered outliers",
    "a sink",
    "sharp scores",
    "values with spikes and a mean",
)


def seeded_qkv(kind, batch, queries, keys, heads, dtype, device, width=128):
    assert kind in KINDS
    generator = torch.Generator(device).manual_seed(0)

    def normal(*size):
        return torch.randn(size, device=device, generator=generator)

    def rare(share, *size):
        return torch.rand(size, device=device, generator=generator) < share

    q, k, v = (normal(batch, tokens, heads, width) for tokens in (queries, keys, keys))
    if "outlying channels" in kind:
        k[..., 5::41] *= 12
        if "queries" in kind:
            q[..., 5::82] *= 4
        q /= 3
    if "large mean" in kind:
        k += 20 * normal(batch, 1, heads, width)
    if kind == "outlying keys":
        k[:, 3::500] *= 4
    if kind == "scattered outliers":
        q, k, v = (x + 10 * normal(*x.shape) * rare(0.001, *x.shape) for x in (q, k, v))
    if kind == "a sink":
        direction = normal(batch, 1, heads, width)
        q += direction / 2
        k[:, :1] = 2 * direction
    if kind == "sharp scores":
        q *= 4
    if kind == "values with spikes and a mean":
        v[..., 7] += 50 * normal(batch, keys, heads) * rare(0.01, batch, keys, heads)
        v += normal(batch, 1, heads, width) / 10
    return q.to(dtype), k.to(dtype), v.to(dtype)


def exact_attention(q, k, v, scale=None):
    """In fp32, a head at a time."""
    scale = q.shape[3] ** -0.5 if scale is None else scale
    heads = zip(q.unbind(2), k.unbind(2), v.unbind(2), strict=True)
    return torch.stack(
        [(scale * q.float() @ k.float().mT).softmax(2) @ v.float() for q, k, v in heads], 2
    )


def relative_error(got, exact):
    return float((got.float() - exact).norm() / exact.norm())
