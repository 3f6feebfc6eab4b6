"""Merge the detections of overlapping slabs into lesions, each with its sharpest slice and its range."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, logit

from algorithms.diagnosis.scores import get_detector_malignancy
from algorithms.findings import FindingType
from algorithms.geometry import Point
from algorithms.view import LesionCandidate

type Profile = NDArray[np.float64]  # one value for each slice

MAX_BLOCK_COUNT = 7  # bounds the time: the detector runs once more than there are blocks
MIN_BLOCK_MM = 4.0
MAX_LESION_COUNT = 6  # as many as the detector returns for a 2D view
UNDETECTED_SCORE = 0.01  # of a lesion in a slab that has no candidate at its position
WEAKER_SLAB_WEIGHT = 0.25  # in one of its two slabs, a lesion is often hidden by the other block's tissue
MIN_VALLEY_DEPTH = 0.2  # in log RMS contrast, between the focal planes of two lesions at one position
MIN_LOG_ODDS_DROP = 1.0  # of the score in a slab between two such lesions
MIN_HALF_RANGE_MM = 2.0


@dataclass(eq=False)
class MergedLesion:
    candidate: LesionCandidate
    block_index: int
    sharpness: Profile
    slice_index: int

    def get_index_range(self, depths_mm: Profile) -> range:
        """Return the slices around the sharpest with over half of its peak contrast, within the lesion's radius."""
        contrast = np.exp(self.sharpness)
        is_sharp = contrast >= (contrast[self.slice_index] + contrast.min()) / 2
        distances_mm = abs(depths_mm - depths_mm[self.slice_index])
        is_inside = is_sharp & (distances_mm <= max(self.candidate.extent_mm) / 2)
        return _find_run(is_inside | (distances_mm <= MIN_HALF_RANGE_MM), self.slice_index)


def split_into_blocks(depths_mm: Profile) -> list[range]:
    """Partition the slice indices into consecutive blocks of similar size."""
    block_count = int(np.clip(np.ptp(depths_mm) / MIN_BLOCK_MM, 1, min(MAX_BLOCK_COUNT, len(depths_mm))))
    edges = np.linspace(0, len(depths_mm), block_count + 1).round().astype(int).tolist()
    return [range(start, stop) for start, stop in pairwise(edges)]


def list_slabs(blocks: Sequence[range]) -> list[range]:
    """Return slabs of two adjacent blocks, and of each outer block alone. Block i is in slabs i and i + 1."""
    return [blocks[0], *(range(first.start, second.stop) for first, second in pairwise(blocks)), blocks[-1]]


def merge_detections(
    all_detections: Sequence[Sequence[LesionCandidate]],
    kind: FindingType,
    blocks: Sequence[range],
    measure_sharpness: Callable[[Point, Point], Profile],
) -> list[MergedLesion]:
    """Return the most suspicious lesions of `kind`, given the candidates of each slab of `list_slabs(blocks)`."""
    detections = [[candidate for candidate in slab if candidate.kind == kind] for slab in all_detections]
    lesions: list[MergedLesion] = []
    block_candidates = [
        (candidate, block_index)
        for block_index, slab_pair in enumerate(pairwise(all_detections))
        for candidate in _combine_slabs(*slab_pair)
        if candidate.kind == kind
    ]
    for candidate, block_index in sorted(block_candidates, key=lambda entry: -get_detector_malignancy(entry[0])):
        slab_scores = [
            max((get_detector_malignancy(other) for other in others if _are_overlapping(candidate, other)), default=0)
            for others in detections
        ]
        is_detected = np.zeros(blocks[-1].stop, np.bool_)
        for slab, score in zip(list_slabs(blocks), slab_scores, strict=True):
            is_detected[slab.start : slab.stop] |= score > 0
        sharpness = measure_sharpness(candidate.center_mm, candidate.extent_mm)
        block = blocks[block_index]
        start_index = block.start + int(sharpness[block.start : block.stop].argmax())
        slice_index = _climb_to_peak(sharpness, start_index, _find_run(is_detected, start_index))
        for lesion in (lesion for lesion in lesions if _are_overlapping(lesion.candidate, candidate)):
            if not _has_valley(lesion.sharpness, lesion.slice_index, slice_index):
                if lesion.sharpness[slice_index] > lesion.sharpness[lesion.slice_index] + MIN_VALLEY_DEPTH:
                    lesion.slice_index = slice_index  # the higher score was that of the lesion's out-of-plane blur
                break
            first, last = sorted((lesion.block_index, block_index))
            lowest_score = min(slab_scores[first + 2 : last], default=1)
            if not _is_much_lower(lowest_score, candidate):
                # One of the two is the other's blur, over tissue that is in focus. Similar scores do not say which.
                is_sharper = lesion.sharpness[slice_index] > lesion.sharpness[lesion.slice_index]
                if is_sharper and not _is_much_lower(get_detector_malignancy(candidate), lesion.candidate):
                    lesion.slice_index = slice_index
                break
        else:
            lesions.append(MergedLesion(candidate, block_index, sharpness, slice_index))
    return lesions[:MAX_LESION_COUNT]


def _combine_slabs(first: Sequence[LesionCandidate], second: Sequence[LesionCandidate]) -> Iterator[LesionCandidate]:
    """Yield candidates with a weighted mean of their log odds in two slabs, so that an isolated one scores low."""
    for candidates, others in ((first, second), (second, first)):
        for candidate in candidates:
            matches = [other for other in others if _are_overlapping(candidate, other)]
            same_kind = (other for other in matches if other.kind == candidate.kind)
            match = max(same_kind, key=get_detector_malignancy, default=None)
            if match and get_detector_malignancy(match) > get_detector_malignancy(candidate):
                continue  # the pair is yielded with the position of `match`
            cancer_score = candidate.cancer_score
            if cancer_score is not None:  # a calcified mass can have its cancer score under either kind
                cancer_score = _average_scores(
                    cancer_score, max((other.cancer_score or 0 for other in matches), default=0)
                )
            score = _average_scores(candidate.score, match.score if match else 0)
            yield replace(candidate, score=score, cancer_score=cancer_score)


def _average_scores(score: float, other_score: float) -> float:
    low, high = sorted(logit(np.clip([score, max(other_score, min(score, UNDETECTED_SCORE))], 1e-6, 1 - 1e-6)))
    return float(expit(WEAKER_SLAB_WEIGHT * low + (1 - WEAKER_SLAB_WEIGHT) * high))


def _is_much_lower(score: float, candidate: LesionCandidate) -> bool:
    return bool(logit(score) <= logit(get_detector_malignancy(candidate)) - MIN_LOG_ODDS_DROP)


def _are_overlapping(first: LesionCandidate, second: LesionCandidate) -> bool:
    """Return whether the centre of either candidate is inside the ellipse of the other, with a margin."""
    radii_mm = np.maximum(first.extent_mm, second.extent_mm) / 2 + 1
    return bool(np.linalg.norm(np.subtract(first.center_mm, second.center_mm) / radii_mm) < 1)


def _climb_to_peak(sharpness: Profile, start_index: int, limits: range) -> int:
    """Return the sharpest slice within `limits` that no valley separates from `start_index`."""
    reachable = (index for index in limits if not _has_valley(sharpness, start_index, index))
    return max(reachable, key=lambda index: (sharpness[index], -abs(index - start_index)))


def _has_valley(sharpness: Profile, first_index: int, second_index: int) -> bool:
    between = sharpness[min(first_index, second_index) : max(first_index, second_index) + 1]
    return bool(between.min() < min(between[0], between[-1]) - MIN_VALLEY_DEPTH)


def _find_run(mask: NDArray[np.bool_], index: int) -> range:
    """Return the run of true values around `index`, which is included even if it is false."""
    false_indices = np.flatnonzero(~mask)
    start = false_indices[false_indices < index].max(initial=-1) + 1
    return range(int(start), int(false_indices[false_indices > index].min(initial=len(mask))))
