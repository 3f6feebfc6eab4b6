"""The crops that the mass detectors learn from."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
from numpy.random import Generator

from algorithms.geometry import Image, Points, compute_area_mm2
from algorithms.labelled import Case, Label
from algorithms.masses.learned import BACKGROUND_VALUE, PIXEL_MM, STRIDE, prepare_network_input
from algorithms.training.detection.examples import SOFT_TISSUE_KINDS, Example, Region, read_examples
from algorithms.training.detection.targets import Crop, compute_cell_offsets, create_crop, cut_crop
from algorithms.training.networks import augment
from algorithms.training.networks.loop import sample_across_groups, sample_item
from algorithms.training.run import TrainingRun

MAX_SCALE = 1.35
PASTE_PROBABILITY = 0.55  # about half of the attempts meet the background
PASTED_DIAMETER_MM = (9, 22)  # the sizes that screening finds
MIN_PASTED_SCALE = 0.45
PASTED_CONTRAST = (0.7, 1.05)
SUSPECTED_RADIUS_MM = 8
MIN_MINED_VIEW_COUNT = 200  # with fewer, their share of the crops shrinks, so that none is repeated too often


def read_mass_examples(training_run: TrainingRun) -> list[Example]:
    cases = [case for case in training_run.cases if not case.is_crop]
    return list(
        read_examples(training_run, "masses", cases, lambda view, _: prepare_network_input(view), _create_region)
    )


def _create_region(case: Case, label: Label, center: Points, radii: Points) -> Region:
    if label.kind == "lesion" and not _is_compact(label, radii * PIXEL_MM):
        return Region(center, radii)
    return Region(center, radii, True if label.kind in SOFT_TISSUE_KINDS else None, case.is_malignant(label))


def _is_compact(label: Label, radii_mm: Points) -> bool:
    """A region of no stated kind may be thickened skin or half a breast; only a compact one counts as a mass."""
    fill_ratio = 1.0 if label.outline is None else compute_area_mm2(label.outline) / label.width / label.height
    return bool(fill_ratio > 0.45 and radii_mm.min() > 3 and radii_mm.max() < min(32, 2.2 * radii_mm.min()))


def _has_unlocated_cancer(example: Example) -> bool:
    return bool(example.case.cancer) and not any(region.cancer_target for region in example.regions)


def _get_background_certainty(example: Example) -> tuple[float, float]:
    if "mass" in example.case.complete:
        return 1.0, 0.0 if _has_unlocated_cancer(example) else 1.0
    if example.case.cancer is False:
        return 0.3, 1.0  # benign masses go unlisted
    return (0.2, 0.2) if example.regions else (0.0, 0.0)


class MassCropSampler:
    def __init__(self, examples: list[Example]) -> None:
        self.examples = examples
        self.normal_views = [example for example in examples if example.case.cancer is False and not example.regions]
        self.complete_views = [example for example in examples if _get_background_certainty(example)[1] == 1]
        self.unlocated_cancers = list(filter(_has_unlocated_cancer, examples))
        self.lesions = defaultdict(list)  # by source and outcome
        for example in examples:
            for index, region in enumerate(example.regions):
                if region.lesion_target or (region.cancer_target and len(example.regions) == 1):
                    self.lesions[example.case.source, bool(region.cancer_target)].append((example, index))

    def draw_crops(self, random: Generator, side: int, count: int) -> list[Crop]:
        """Return crops on lesions, on hard negatives, on random tissue, and on suspected cancers without a label."""
        hard_negatives, suspected_cancers = (
            [example for example in examples if example.hard_points]
            for examples in (self.complete_views, self.unlocated_cancers)
        )
        negative_share, suspected_share = (
            min(1, len(examples) / MIN_MINED_VIEW_COUNT) for examples in (hard_negatives, suspected_cancers)
        )
        weighted_samplers = (
            (0.5 * bool(self.lesions), lambda: self._cut_lesion(random, side)),
            (0.25 * negative_share, lambda: _cut_hard_negative(random, hard_negatives, side)),
            (0.12, lambda: self._cut_tissue(random, side)),
            (0.1 * suspected_share, lambda: _cut_suspected(random, suspected_cancers, side)),
        )
        weights = np.array([weight for weight, _ in weighted_samplers])
        indices = np.searchsorted(np.cumsum(weights / weights.sum()), (np.arange(count) + random.random()) / count)
        crops = [weighted_samplers[index][1]() for index in random.permutation(indices)]
        return [crop._replace(pixels=jitter_appearance(random, crop.pixels[0])[None]) for crop in crops]

    def _cut_lesion(self, random: Generator, side: int) -> Crop:
        ((example, index),) = sample_across_groups(random, self.lesions, 1)
        region = example.regions[index]
        diameter_mm = 2 * region.radii.mean() * PIXEL_MM
        scale = float(np.clip(random.uniform(*PASTED_DIAMETER_MM) / diameter_mm, MIN_PASTED_SCALE, 1.2))
        can_paste = self.normal_views and region.lesion_target and scale * region.radii.max() < side / 4
        if can_paste and random.random() < PASTE_PROBABILITY:
            # In a normal breast of another source, a lesion cannot be recognised by its source's appearance.
            donor, regions = _cut_example(random, example, region.center, side, scale)
            recipient, pasted = sample_item(random, self.normal_views), regions[index]
            tissue, _ = _cut_example(random, recipient, None, side)
            if (pixels := _paste_tissue(random, donor, tissue, pasted)) is not None:
                regions = [other for other in regions if np.hypot(*(other.center - pasted.center)) < pasted.radii.max()]
                return create_crop(pixels, regions, _get_background_certainty(recipient), STRIDE)
        pixels, regions = _cut_example(random, example, region.center, side)
        return create_crop(pixels, regions, _get_background_certainty(example), STRIDE)

    def _cut_tissue(self, random: Generator, side: int) -> Crop:
        example = sample_item(random, self.complete_views)
        pixels, regions = _cut_example(random, example, None, side)
        if self.normal_views and not regions and random.random() < 0.5:  # a blend's seam must not imply a lesion
            donor, _ = _cut_example(
                random, sample_item(random, self.normal_views), None, side, random.uniform(0.6, 1.2)
            )
            decoy = Region(np.full(2, side / 2), np.full(2, random.uniform(8, side / 5)))
            if (blended := _paste_tissue(random, donor, pixels, decoy)) is not None:
                pixels = blended
        return create_crop(pixels, regions, _get_background_certainty(example), STRIDE)


def jitter_appearance(random: Generator, pixels: Image) -> Image:
    jittered = augment.jitter_tone_curve(random, augment.jitter_sharpness_and_noise(random, pixels, 0.22))
    return np.where(pixels <= BACKGROUND_VALUE, np.float32(BACKGROUND_VALUE), jittered.clip(BACKGROUND_VALUE, 6))


def _cut_hard_negative(random: Generator, examples: list[Example], side: int) -> Crop:
    example = sample_item(random, examples)
    pixels, regions = _cut_example(random, example, example.sample_hard_point(random), side)
    return create_crop(pixels, regions, _get_background_certainty(example), STRIDE)


def _cut_suspected(random: Generator, examples: list[Example], side: int) -> Crop:
    example = sample_item(random, examples)
    region = Region(example.sample_hard_point(random), np.full(2, SUSPECTED_RADIUS_MM / PIXEL_MM))
    pixels, (region,) = _cut_example(random, replace(example, regions=[region]), region.center, side)
    is_suspected = np.hypot(*compute_cell_offsets(region, side, STRIDE)) < 1
    return create_crop(pixels, [], (0, 0), STRIDE)._replace(suspected_cells=is_suspected.astype(np.float32))


def _cut_example(
    random: Generator, example: Example, center: Points | None, side: int, scale: float | None = None
) -> tuple[Image, list[Region]]:
    """A `center` or `scale` of None is sampled."""
    pixels = example.pixels
    if center is None:
        points = random.integers(pixels.shape[::-1], size=(12, 2))
        center = points[np.argmax(pixels[points[:, 1], points[:, 0]] > BACKGROUND_VALUE)].astype(np.float64)
    scale = scale or augment.sample_log_uniform(random, MAX_SCALE)
    return cut_crop(random, pixels, example.regions, center, side, scale, BACKGROUND_VALUE)


def _paste_tissue(random: Generator, donor: Image, recipient: Image, region: Region) -> Image | None:
    """Blend `region` of `donor` into `recipient`. Return None if either has background there."""
    rows, columns = np.ogrid[: len(recipient), : len(recipient)]
    distances = np.hypot(columns - region.center[0], rows - region.center[1])
    outer_radius = region.radii.max() * random.uniform(1.0, 1.4) + random.uniform(13, 25)
    opacity = np.clip((outer_radius - distances) / 16, 0, 1).astype(np.float32)
    is_tissue = np.minimum(donor, recipient) > BACKGROUND_VALUE + 0.1
    if not is_tissue[distances < 1.2 * region.radii.max() + 6].all():
        return None
    opacity *= augment.blur_image(is_tissue.astype(np.float32), 4) ** 4
    donor = augment.blur_image(donor, random.uniform(0.3, 0.7)) * np.float32(random.uniform(*PASTED_CONTRAST))
    seam = opacity * (1 - opacity)
    offset = np.sum((recipient - donor) * seam) / (seam.sum() + np.float32(1e-3))
    return np.asarray(recipient + opacity * (donor + offset - recipient), np.float32)
