"""A block whose forward is a list of steps, as a later ComfyUI might write one.

The tests load this file under a name in `comfy.ldm`, so that it counts as ComfyUI's code.
"""

import random

import comfy.ldm.modules.attention
import comfy.model_management
import comfy.quant_ops
import torch
from torch import nn
from torch.nn import functional

WIDTH, HEADS, GROUPS = 64, 8, 3
calls = 0
KEPT = []


class Block(nn.Module):
    def __init__(self, steps, operations):
        super().__init__()
        self.steps, self.count, self.last = tuple(steps), 0, None
        self.layers = nn.ModuleList(operations.Linear(WIDTH, WIDTH) for _ in range(4))
        self.wide, self.to_heads = (
            operations.Linear(WIDTH, 3 * WIDTH),
            operations.Linear(WIDTH, HEADS),
        )
        self.narrow = operations.Linear(2 * WIDTH, WIDTH)
        self.layer_norm, self.rms_norm = (
            operations.LayerNorm(WIDTH),
            operations.RMSNorm(WIDTH, 1e-6),
        )
        self.head_norm = operations.RMSNorm(WIDTH // HEADS, 1e-6)
        self.table = nn.Parameter(torch.empty(3, WIDTH))

    def forward(self, x, other, modulation, rope, options):
        """Each step takes two earlier values, and adds one."""
        values = [x, other]
        self.check(options)
        for name, first, second, variant in self.steps:
            a, b = values[-1 - first % len(values)], values[-1 - second % len(values)]
            values.append(getattr(self, f"step_{name}")(a, b, variant, modulation, rope, options))
        return values[-1], {"also": [values[self.steps[0][3] % len(values)], values[-1][:, 1:]]}

    def check(self, options):
        assert "index" in options

    def row(self, modulation, variant, like):
        """One row for all tokens, for each sample, for each group of tokens, or for each token."""
        table = comfy.model_management.cast_to(self.table, like.dtype, like.device)[variant % 3]
        rows = modulation + table
        match variant % 4:
            case 0:
                return table
            case 1:
                return rows[:, :1]
            case 2:
                return rows.repeat_interleave(like.shape[1] // GROUPS, 1)
        return rows.repeat(1, like.shape[1] // GROUPS, 1)

    def step_linear(self, a, b, variant, *_):
        return self.layers[variant % 4](a)

    def step_norm(self, a, b, variant, *_):
        if variant % 3 == 2:
            return functional.rms_norm(a.float(), (WIDTH,)).to(a.dtype)
        return (self.layer_norm, self.rms_norm)[variant % 3](a)

    def step_modulate(self, a, b, variant, modulation, *_):
        a = self.step_norm(a, b, variant // 7)
        scale, shift = self.row(modulation, variant, a), self.row(modulation, variant // 2, a)
        match variant % 5:
            case 0:
                return torch.addcmul(shift, a, 1 + scale)
            case 1:
                return a.mul_(scale + 1).add_(shift)
            case 2:
                return a * scale + shift
            case 3:
                return (a + shift) * (1 + scale)
        return a * (2 + scale) - shift

    def step_residual(self, a, b, variant, modulation, *_):
        gate, a = self.row(modulation, variant, a), self.layers[variant % 4](a)
        match variant % 5:
            case 0:
                return torch.addcmul(b, a, gate)
            case 1:
                return b.addcmul_(gate.tanh(), self.rms_norm(a))
            case 2:
                return a.add_(b)
            case 3:
                return torch.add(b, a * gate, alpha=0.5)
        return gate * a + b

    def step_by_rows(self, a, b, variant, modulation, *_):
        cut, normed, branch = 1 + variant % 7, self.rms_norm(a), self.layers[0](a)
        for index, rows in enumerate((slice(cut), slice(cut, None))):
            normed[:, rows].mul_(1 + modulation[:, index, None]).add_(modulation[:, 2:])
            b[:, rows].addcmul_(branch[:, rows], modulation[:, index, None])
        return self.layers[1](normed)

    def step_mlp(self, a, b, variant, *_):
        first, second, third = self.wide(a).chunk(3, -1)
        activation = (functional.silu, functional.gelu, torch.sigmoid, torch.tanh)[variant % 4]
        match variant % 3:
            case 0:
                return self.layers[2](activation(first) * third)
            case 1:
                return self.narrow(torch.cat([activation(second).mul_(first), b], -1))
        return self.layers[3](2 * activation(self.layers[0](a)) * self.layers[1](b)) + second

    def step_attend(self, a, b, variant, modulation, rope, options):
        batch, tokens, _ = a.shape
        q, k, v = self.wide(a).view(batch, tokens, 3, HEADS, -1).unbind(2)
        if variant % 2:
            k = self.layers[0](b).view(q.shape)
        if variant % 3:
            q, k = self.head_norm(q), self.head_norm(k)
        if variant % 5 < 3:
            kitchen = comfy.quant_ops.ck
            q, k = (kitchen.apply_rope, kitchen.apply_rope_split_half)[variant % 5 == 1](q, k, rope)
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        if variant % 7 == 0:
            k, v = (each[:, :2].repeat_interleave(HEADS // 2, 1) for each in (k, v))
        elif variant % 7 == 1:
            k, v = (each[:, :2].repeat(1, HEADS // 2, 1, 1) for each in (k, v))
        elif variant % 7 == 2:
            k, v = torch.cat([k, q[:, :, 2:]], 2), torch.cat([v, k[:, :, 2:]], 2)
        attention = comfy.ldm.modules.attention.optimized_attention
        out = attention(q, k, v, HEADS, skip_reshape=True, transformer_options=options)
        if variant % 4 == 0:
            gates = 2 * torch.sigmoid(self.to_heads(a))
            out = (out.view(batch, tokens, HEADS, -1) * gates[..., None]).flatten(2)
        return self.layers[3](out)

    def step_move(self, a, b, variant, *_):
        batch, tokens, _ = a.shape
        match variant % 7:
            case 0:
                return a.clone()
            case 1:
                return a.transpose(1, 2).contiguous().transpose(1, 2)
            case 2:
                return torch.cat([a[:, 5:], b[:, :5]], 1)
            case 3:
                return a.reshape(batch, GROUPS, -1, WIDTH).transpose(1, 2).reshape(a.shape)
            case 4:
                return torch.cat([b[..., 16:], a[..., :16]], -1)
            case 5:
                return a[:, :1].expand(-1, tokens, -1).contiguous()
        return a[...]

    def step_write(self, a, b, variant, *_):
        match variant % 5:
            case 0:
                a[:, 2:7] = b[:, 3:8] * 2
            case 1:
                a[..., 8:24].mul_(-1)
            case 2:
                a += self.layers[1](b)
            case 3:
                a[:, ::2].add_(self.layers[2](b)[:, ::2])
            case 4:
                a.copy_(self.layer_norm(b))
        return a

    def step_unknown(self, a, b, variant, *_):
        ramp = torch.arange(WIDTH, device=a.device) / torch.tensor(64.0)
        return (a.cumsum(1) / 4, a.softmax(-1) + b, a.roll(1, 1), a * b.tanh() + ramp)[variant % 4]

    def step_branch(self, a, b, variant, modulation, rope, options):
        taken = (options["index"] % 2, options.get("flag"), len(a) > 1, a is b)[variant % 4]
        return self.layers[0](a) if taken else -b

    def step_state(self, a, b, variant, modulation, rope, options):
        global calls
        match variant % 9:
            case 0:
                self.count += 1
                return a * (1 + self.count / 8)
            case 1:
                last, self.last = self.last, a.mean(0, keepdim=True)
                return a if last is None else a + last
            case 2:
                return a * 2 if a[0, 0, 0] > 0 else b
            case 3:
                return a + torch.randn_like(a)
            case 4:
                calls += 1
                return a * (1 + calls / 8)
            case 5:
                KEPT.append(a.mean(0, keepdim=True))
                return a + KEPT[0]
            case 6:
                options["seen"] = options.get("seen", 0) + 1
                return a / options["seen"]
            case 7:
                self.table.mul_(0.9)
                return a + self.table[0]
        return a * random.uniform(1, 2)
