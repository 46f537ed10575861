"""Timestamps into a constant frame rate, at which each frame is shown when a player shows it."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

#: Seconds by which an exact timestamp may be off, since many files count in milliseconds.
ROUNDING = 0.00101
_USUAL_RATES = (1, 2, 5, 10, 12, 15, 20, 24, 25, 30, 48, 50, 60, 90, 100, 120, 144, 240)
# Seconds by which the nearest slot may miss a frame of a variable rate: half a frame of film.
_JUDDER = 0.021
# A rate may be this much higher than is needed, if it is exact or usual.
_SPARE = 1.3
# Fewer frames than this in quick succession are a burst, which does not raise the rate above 60.
_BURST = 8
_NTSC = Fraction(1000, 1001)


@dataclass(frozen=True)
class Timeline:
    """Slot `k` is shown `k / rate` after the first frame, and holds the last frame due by then."""

    rate: Fraction
    #: The slot from which each of the file's frames is due.
    slots: Sequence[int]

    @property
    def dropped(self) -> list[int]:
        """The slot of each frame that the next one replaces before it is shown."""
        return [slot for slot, following in itertools.pairwise(self.slots) if slot == following]


def timeline(seconds: Sequence[float], claimed: Iterable[Fraction | None]) -> Timeline:
    """`seconds` are sorted. A rate that a header has `claimed` is used only where they bear it out.

    Frames that only jitter about a constant rate get a slot each. Others get about the lowest rate
    that keeps all of them, each within a frame of its time.
    """
    times = np.asarray(seconds, float) - seconds[0]
    rates = [rate for rate in claimed if rate and 0.01 <= rate <= 1000]
    if not times[-1]:
        return Timeline(rates[0] if rates else Fraction(25), range(len(times)))

    def drift(rate: Fraction) -> float:
        return max(float(abs(times - np.arange(len(times)) / float(rate)).max()), ROUNDING)

    rate = min(rates + _near((len(times) - 1) / times[-1]), key=drift)
    gaps = np.sort(np.diff(times))
    is_even = gaps[-1] < 1.5 * gaps[(len(gaps) - 1) // 2]  # no frame is missing
    if drift(rate) <= max(is_even * min(0.5 / rate, 2 * _JUDDER), ROUNDING):
        return Timeline(rate, range(len(times)))
    return _conformed(times, rates)


def _near(rate: float) -> list[Fraction]:
    """The rates that a measured one may stand for, roundest first."""
    exact = Fraction(rate).limit_denominator(1001)
    rates = Fraction(round(rate)), round(rate / _NTSC) * _NTSC, Fraction(round(rate * 2), 2), exact
    return [each for each in rates if each] or [Fraction(rate)]


def _conformed(times: np.ndarray, claimed: list[Fraction]) -> Timeline:
    gaps = np.diff(np.unique(times))
    middle = np.sort(gaps)[(len(gaps) - 1) // 2]
    measured = _near(1 / gaps[abs(gaps - middle) < middle / 2].mean())
    runs = times[_BURST:] - times[:-_BURST]
    most = max(_SPARE * _BURST / max(runs.min(), ROUNDING), 60) if len(runs) else 60

    def miss(rate: Fraction) -> float:
        places = times * float(rate)
        return float(abs(places - places.round()).max() / rate)

    rates = dict.fromkeys([*map(Fraction, _USUAL_RATES), *claimed, *measured])
    fine = [rate for rate in rates if rate <= min(most, 240) and miss(rate) <= _JUDDER]
    lines = [Timeline(rate, _slots(times * float(rate), ROUNDING * rate)) for rate in fine]
    fewest = min(dropped := [len(line.dropped) for line in lines])
    # Where no rate keeps every frame, a few more are not worth a higher one.
    allowed = fewest and fewest + len(times) // 100
    lines = [line for line, count in zip(lines, dropped, strict=True) if count <= allowed]
    lowest = min(line.rate for line in lines)
    # The first of equals is taken, so a usual rate comes before a claimed or a measured one.
    lines = [line for line in lines if line.rate <= _SPARE * lowest]
    return min(lines, key=lambda line: miss(line.rate) > ROUNDING)


def _slots(places: np.ndarray, rounding: float) -> list[int]:
    """Each frame's nearest slot. Where that is taken, the frame may be up to one slot late."""
    slots, slot = [], -1
    for place in places.tolist():
        slot = max(round(place), min(slot + 1, math.floor(place + 1 + rounding)))
        slots.append(slot)
    return slots
