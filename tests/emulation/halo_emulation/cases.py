"""Which cases of the `backend` fixture are emulated: all but these."""

import math

import pytest

#: An emulated convolution's time goes with its weights, since a tile costs the same however empty.
_MOST_WEIGHTS = 192 * 192 * 27


def is_kept(item: pytest.Item) -> bool:
    params = item.callspec.params if hasattr(item, "callspec") else {}
    if params.get("backend") != "emulated":
        return True
    channels = params.get("channels", 1) * params.get("out_channels", 1)
    weights = channels * math.prod(params.get("kernel", ()))
    return weights <= _MOST_WEIGHTS and not any(
        map(item.get_closest_marker, ("gpu", "no_emulation"))
    )
