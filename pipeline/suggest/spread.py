"""The tolerance that takes in a reading's noise, and leaves its outliers out.

Noise falls on both sides of the target, and a site's or a model's fault on one. So each side is
measured by itself, and the quieter one counts. Below, a third of the devices are far too high:

>>> noise = np.random.default_rng(1).normal(0, 0.1, 3000)
>>> spread_of(noise + np.tile([0, 0, 1], 1000), size=np.full(3000, 50.0)).members
{'tolerance_abs': Decimal('0.36')}
"""

from decimal import ROUND_CEILING, Context, Decimal
from typing import NamedTuple

import numpy as np

from pipeline.suggest.groups import Floats

_TWO_DIGITS_UP = Context(prec=2, rounding=ROUND_CEILING)
_LESSER_SIDE = 0.2
"""Of noise, at least this share lies on each side."""


class Spread(NamedTuple):
    floor: Decimal
    ratio: Decimal
    is_two_sided: bool

    @property
    def members(self) -> dict[str, Decimal]:
        return {"tolerance_ratio": self.ratio} if self.ratio else {"tolerance_abs": self.floor}

    def allowed(self, size: Floats) -> Floats:
        """It has a floor or a ratio, and never both."""
        return size * float(self.ratio) + float(self.floor)


def spread_of(distance: Floats, size: Floats) -> Spread:
    """Takes distances that are not 0, and the larger magnitude of the two numbers of each."""
    limit, is_two_sided = _limit(distance)
    is_whole = (distance == distance.round()).all()
    absolute = Spread(_rounded(np.floor(limit) if is_whole else limit), Decimal(0), is_two_sided)
    small, large = quantiles(size, 0.1, 0.9)
    # Among numbers of one size, a ratio says nothing that an amount does not.
    if not (is_two_sided and size.all() and large > 1.5 * small):
        return absolute
    relative = Spread(Decimal(0), _rounded(_limit(distance / size)[0]), True)
    if relative.ratio >= 1:
        return absolute

    def passing(spread: Spread) -> float:
        passes = np.abs(distance) <= spread.allowed(size)
        return float(max(passes[distance < 0].mean(), passes[distance > 0].mean()))

    # The form that fits is the tighter on the whole, unless it lets less of the noise through.
    gain = passing(relative) - passing(absolute)
    is_tighter = np.log(relative.allowed(size) / float(absolute.floor)).mean() < -0.05
    return relative if gain > 0.01 or (is_tighter and gain > -0.01) else absolute


def quantiles(values: Floats, *shares: float) -> list[float]:
    """As `np.quantile`, which takes ten times as long over a few dozen values."""
    positions = np.multiply(shares, len(values) - 1)
    return list(np.interp(positions, np.arange(len(values)), np.sort(values)).tolist())


def _limit(distance: Floats) -> tuple[float, bool]:
    """Returns how far the noise reaches, and whether it does so on both sides."""
    sides = [side for side in (distance[distance > 0], -distance[distance < 0]) if len(side) >= 3]
    if len(sides) == 2:
        near, far = sorted(map(_reach, sides))
        limit = far if far <= 1.3 * near else near
        within = [int((side <= limit).sum()) for side in sides]
        if min(within) >= _LESSER_SIDE * sum(within) and sum(within) >= len(distance) / 4:
            return limit, True
    return _reach(np.abs(distance)), False


def _reach(side: Floats) -> float:
    """Clips the outliers, and goes some way beyond what is left: 3.8 sigma of normal noise."""
    limit = 7 * quantiles(side, 0.5)[0]
    for _ in range(3):
        most, nearly_all = quantiles(side[side <= limit], 0.9, 0.995)
        limit = min(2.3 * most, 1.5 * nearly_all)
    return limit


def _rounded(limit: float) -> Decimal:
    return _TWO_DIGITS_UP.create_decimal(f"{limit:.9g}").normalize()
