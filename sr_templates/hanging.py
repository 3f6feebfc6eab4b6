"""The hanging protocol: the display order of views, shared by the overview image and the console."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

STANDARD_PROJECTIONS = ("CC", "MLO")


class ViewPair(NamedTuple):
    projection: str
    is_extra: bool  # a repeat or an extra view, which needs no counterpart
    right_index: int | None  # index into the `views` argument
    left_index: int | None


def arrange_view_pairs(views: Sequence[tuple[str, str]], volume_flags: Sequence[bool] = ()) -> list[ViewPair]:
    """Pair (laterality, projection) views right with left: standard projections first, even if missing.

    Views whose flag is set are tomosynthesis volumes, which are paired with each other after the 2D views.
    """
    keys = [(*view, bool(volume_flags and volume_flags[index])) for index, view in enumerate(views)]
    pairs: list[ViewPair] = []
    for is_volume in sorted({key[2] for key in keys}) or [False]:
        for projection in dict.fromkeys([*STANDARD_PROJECTIONS, *(projection for _, projection in views)]):
            indices = [
                [index for index, key in enumerate(keys) if key == (side, projection, is_volume)] for side in "RL"
            ]
            is_missing = projection not in {*(pair.projection for pair in pairs), *(key[1] for key in keys)}
            for repeat, (right, left) in enumerate([(None, None)] if is_missing else zip_longest(*indices)):
                pairs.append(ViewPair(projection, repeat > 0 or projection not in STANDARD_PROJECTIONS, right, left))
    return sorted(pairs, key=lambda pair: pair.is_extra)
