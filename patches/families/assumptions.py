"""What readers take for granted of layers and settings that no parameter shows.

Other nodes can change any of it, before Halo's node or after. The first-call check would not do
instead: it allows for bf16's rounding, and its clip is too short to have chunks.
"""

from __future__ import annotations

import re
from typing import Any

from torch import nn

from ...engine.ir import Conv
from .reader import Tree, Unrecognised

_NOTHING = ("Identity", "Dropout")
#: The classes that a layer without parameters may have, by how its name ends.
_LAYERS = {
    r"residual\.[14]|head\.1|stack\.[14]|swish|non_?linearity|(conv_)?act": ("SiLU",),
    r"residual\.5|to_out\.1|dropout|(conv_|nin_)?shortcut|norm3|attn_block": _NOTHING,
    r"upsamples\.\d+\.resample\.0": ("Upsample",),
    r"downsamples\.\d+\.resample\.0": ("ZeroPad2d",),
    r"norm[12]|conv_norm_out": ("PixelNorm",),
    r"avg_shortcut": ("AvgDown3D", "DupUp3D"),
    r"d2st": ("DepthToSpaceTime",),
    r"time_proj": ("Timesteps",),
}
_CONTAINERS = ("Module", "ModuleList", "Sequential")

#: The values that an attribute may have, by the name of its module's class or of a base of that.
_SETTINGS: dict[str, dict[str, tuple[Any, ...]]] = {
    "_ConvNd": {"dilation": ((1, 1), (1, 1, 1)), "groups": (1,), "transposed": (False,)},
    "GroupNorm": {"num_groups": (32,)},
    "RMS_norm": {"channel_first": (True,)},
    "PixelNorm": {"dim": (1,), "eps": (1e-8,)},
    "Upsample": {"mode": ("nearest", "nearest-exact"), "with_conv": (True,)},
    "Downsample": {"with_conv": (True,)},
    "ZeroPad2d": {"padding": ((0, 1, 0, 1),), "value": (0,)},
    "CausalConv3d": {"pad_mode": ("first", "constant")},
    "PConv3d": {"causal": (True,)},
    "ResnetBlock3D": {"output_scale_factor": (1,)},
    "Attention": {"heads": (1,), "rescale_output_factor": (1,), "residual_connection": (True,)},
    "Timesteps": {"flip_sin_to_cos": (True,), "downscale_freq_shift": (0,), "scale": (1,)},
    "DiagonalGaussianRegularizer": {"sample": (False,)},
    "DnSmpl": {"refiner_vae": (True,)},
    "UpSmpl": {"refiner_vae": (True,)},
}
_MODES = {"zero": "zeros", "reflect": "reflect", "replicate": "replicate"}


def check_network(tree: Tree, prefixes: tuple[str, ...]) -> None:
    """Raises Unrecognised for the first module under ``prefixes`` that is not as assumed."""
    modules = {n: module for n, module in tree.modules.items() if f"{n}.".startswith(prefixes)}
    for name, module in modules.items():
        if not tree.has(name):
            _check_class(name, module)
        for cls in type(module).__mro__:
            for setting, values in _SETTINGS.get(cls.__name__, {}).items():
                tree.expect(name, setting, *values)
        if isinstance(module, nn.Dropout) and module.training:
            tree.expect(name, "p", 0)
    # Some families' own GroupNorm keeps frames apart, and torch's does not.
    kinds = {type(m).__name__: name for name, m in modules.items() if isinstance(m, nn.GroupNorm)}
    if len(kinds) > 1:
        raise Unrecognised(" and ".join(f"{name} is a {kind}" for kind, name in kinds.items()))


def _check_class(name: str, module: nn.Module) -> None:
    kind = type(module).__name__
    allowed = next((v for k, v in _LAYERS.items() if re.search(rf"\.({k})$", name)), None)
    if allowed is None:
        # A later ComfyUI may add helpers of its own, but whatever is in a list gets run.
        is_own = type(module).__module__.startswith("comfy.") and not name[-1].isdigit()
        if is_own or module._modules or kind in _CONTAINERS:
            return
        allowed = _NOTHING
    if kind not in allowed:
        raise Unrecognised(
            f"{name} has the class {kind}, where Halo expects {' or '.join(allowed)}"
        )


def check_conv(tree: Tree, layer: str, conv: Conv) -> None:
    """A layer that does not pad may still be padded by its caller, as the reader knows."""
    module = tree.modules.get(layer)
    if module is None or len(tree.shape(f"{layer}.weight")) == 2:
        return
    if not isinstance(module, nn.Conv2d | nn.Conv3d):
        raise Unrecognised(f"{layer} is a {type(module).__name__}, not a convolution")
    frames, side = conv.window.stride
    tree.expect(layer, "stride", (frames, side, side)[-len(module.kernel_size) :])
    if len(module.padding) == 3 and module.padding[0]:
        raise Unrecognised(f"{layer} pads time on both sides")
    mode, sides = _MODES[conv.window.border], tuple(module.padding[-2:])
    if sides == (0, 0):
        return
    if module.padding_mode != mode:
        raise Unrecognised(f"{layer} has {module.padding_mode} padding")
    if tuple((side, side) for side in sides) != conv.window.padding:
        raise Unrecognised(f"{layer} has the padding {module.padding}")
