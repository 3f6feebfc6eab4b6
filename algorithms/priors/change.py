"""Classify a finding's change from the registered images. The prior is not searched, so any analyser can be used."""

from dataclasses import dataclass
from math import sqrt

import cv2
import numpy as np
from numpy.typing import NDArray

from algorithms.findings import Finding
from algorithms.geometry import (
    Image,
    Mask,
    Points,
    compute_area_mm2,
    compute_convex_hull,
    compute_mask_bounds,
    rasterise_outline,
    to_point,
)
from algorithms.prior_records import Change, FindingComparison
from algorithms.priors.clusters import SPOT_PIXEL_MM, classify_cluster
from algorithms.priors.registration import PIXEL_MM, ComparableView, Registration, blur_within, compute_correlation

SEARCH_MM = 8.0  # for the displacement that the registration leaves around a finding
MAX_PARALLAX_MM = 8.0
CONTEXT_MM = 18.0  # the width of the surrounding tissue that must match
MIN_CONTEXT_MM2 = 300.0
MIN_CONTEXT_CORRELATION = 0.4
MIN_COVERAGE = 0.9  # of the finding, by the prior's breast
MIN_RADIUS_MM = 2.0
RING_WIDTH = 0.2  # this and the next are multiples of the finding's radius
BACKGROUND_RINGS = slice(8, 10)
MIN_SIZE_CHANGE = 0.15  # of the diameter
MIN_DIFFERENCE = 0.2  # of the finding's contrast
MIN_Z_SCORE = 2.5  # of a difference, against the differences in the surrounding tissue
SPOT_MARGIN_MM = 2.5


@dataclass(frozen=True, eq=False)
class _Region:
    """The surroundings of a finding, aligned in both views."""

    current: Image
    prior: Image
    radii: Image  # each pixel's distance from the finding's centre, 1 on its outline
    is_valid: Mask  # both views have tissue
    is_context: Mask
    radius_mm: float
    shift_mm: Points  # what the local alignment adds to a position before the registration maps it

    @property
    def gain(self) -> float:
        """The factor that gives the prior's context the current one's contrast. Medians ignore edges and lesions."""
        contrast, prior_contrast = (
            float(np.median(np.abs(fine - coarse)[self.is_context]))
            for image in (self.current, self.prior)
            for fine, coarse in [(blur_within(image, self.is_context, sigma_mm) for sigma_mm in (0.6, 3))]
        )
        return contrast / max(prior_contrast, 1e-6)


class ChangeClassifier:
    def __init__(self, current: ComparableView, prior: ComparableView, registration: Registration) -> None:
        self._current, self._prior, self._registration = current, prior, registration
        self._warped_layers = np.dstack(
            [registration.warp_image(prior.texture), registration.warp_image(prior.mask), registration.positions]
        )

    def compare_finding(self, finding: Finding) -> FindingComparison | None:
        """Return None if the prior does not cover the finding, does not match around it, or leaves it ambiguous."""
        if (region := self._align_region(finding)) is None:
            return None
        center_mm = to_point(self._registration.map_points(np.array([finding.center_mm]) + region.shift_mm)[0])
        if finding.kind == "mass":
            change, size_ratio = _classify_mass(region)
            return change and FindingComparison(change, center_mm, size_ratio=size_ratio)
        if not (self._current.context.can_resolve_calcifications and self._prior.context.can_resolve_calcifications):
            return None
        change, counts = classify_cluster(*self._sample_cluster(finding, region))
        return change and FindingComparison(change, center_mm, calcification_counts=counts)

    def _sample_cluster(self, finding: Finding, region: _Region) -> tuple[Image, Image, Mask]:
        """Return the arguments of `classify_cluster`. The prior is resampled by a local affine transform."""
        outline_mm = compute_convex_hull(finding.outline_mm, SPOT_MARGIN_MM)
        center_mm = to_point((outline_mm.min(axis=0) + outline_mm.max(axis=0)) / 2)
        side_mm = float(np.ptp(outline_mm, axis=0).max()) + 4
        patch = self._current.context.sample_patch(center_mm, side_mm, SPOT_PIXEL_MM)
        side = len(patch.pixels) + 2 * round(MAX_PARALLAX_MM / SPOT_PIXEL_MM)
        prior_outline_mm = self._registration.map_points(outline_mm + region.shift_mm)
        offsets = np.column_stack([outline_mm - center_mm, np.ones(len(outline_mm))])
        affine = np.linalg.lstsq(offsets, prior_outline_mm)[0].T
        matrix, prior_center_mm = affine[:, :2], to_point(affine[:, 2])
        source = self._prior.context.sample_patch(prior_center_mm, 2 * side * SPOT_PIXEL_MM, SPOT_PIXEL_MM).pixels
        to_source = np.column_stack([matrix, (len(source) - 1) / 2 - matrix.sum(axis=1) * (side - 1) / 2])
        prior = cv2.warpAffine(source, to_source, (side, side), flags=cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP)
        return patch.pixels, np.asarray(prior * region.gain, np.float32), patch.create_mask(outline_mm)

    def _align_region(self, finding: Finding) -> _Region | None:
        radius_mm = max(MIN_RADIUS_MM, sqrt(compute_area_mm2(finding.outline_mm) / np.pi))
        half_side = round(max(2 * radius_mm, 1.4 * radius_mm + CONTEXT_MM) / PIXEL_MM)
        search, center = round(SEARCH_MM / PIXEL_MM), (np.array(finding.center_mm) / PIXEL_MM).astype(int)
        texture, image, mask, interior = (
            _crop_square(layer.astype(np.float32), center, half_side)
            for layer in (self._current.texture, self._current.image, self._current.mask, self._current.interior)
        )
        radii = _compute_radii(finding, (center - half_side) * PIXEL_MM, 2 * half_side + 1, radius_mm)
        is_context = (interior > 0) & (radii > 1.4)
        candidates = _crop_square(self._warped_layers, center, half_side + search)
        scores = cv2.matchTemplate(np.ascontiguousarray(candidates[..., 0]), texture * is_context, cv2.TM_CCORR)
        x, y = cv2.minMaxLoc(scores)[3]
        aligned = candidates[y : y + len(radii), x : x + len(radii)]
        prior_texture, prior_mask = aligned[..., 0], aligned[..., 1]
        is_valid = (mask > 0) & (prior_mask > 0.99)
        is_context &= is_valid
        lesion = (radii < 1) & (mask > 0)
        if not lesion.any() or is_valid[lesion].mean() < MIN_COVERAGE:
            return None
        has_context = is_context.sum() * PIXEL_MM**2 >= MIN_CONTEXT_MM2
        correlation = compute_correlation(texture[is_context], prior_texture[is_context]) if has_context else -1.0
        if correlation < MIN_CONTEXT_CORRELATION:
            return None
        # The registration partly absorbs a change in size, so near the finding it is replaced by an affine fit.
        is_support = is_context & (radii <= max(2.2, float(np.quantile(radii[is_context], 0.1))))
        weights = ((2.4 - radii) / 0.8).clip(0, 1)
        columns, rows = (
            positions - weights * (residuals - residuals[lesion & is_valid].mean())
            for positions in np.moveaxis(aligned[..., 2:], 2, 0)
            for residuals in [_remove_gradient(positions, is_support)]
        )
        prior_image = np.asarray(cv2.remap(self._prior.image, columns, rows, cv2.INTER_LINEAR), np.float32)
        shift_mm = (np.array([x, y]) - search) * PIXEL_MM
        return _Region(image, prior_image, radii, is_valid, is_context, radius_mm, shift_mm)


def _classify_mass(region: _Region) -> tuple[Change | None, float | None]:
    """Compare the radial contrast profiles. Return the change, and the prior's diameter divided by the current one."""
    current, prior = (_remove_gradient(image, region.is_context) for image in (region.current, region.prior))
    prior = prior * region.gain
    ring_indices = (region.radii[region.is_valid] / RING_WIDTH).astype(int)
    areas = np.bincount(ring_indices, minlength=BACKGROUND_RINGS.stop)[: BACKGROUND_RINGS.stop]
    if not areas[:2].sum() or not areas[BACKGROUND_RINGS].sum():
        return None, None

    def measure_profile(image: Image) -> Points:
        sums = np.bincount(ring_indices, image[region.is_valid], len(areas))[: len(areas)]
        return np.asarray(sums / areas.clip(1) - sums[BACKGROUND_RINGS].sum() / areas[BACKGROUND_RINGS].sum())

    def average_rings(profile: Points, start: int, stop: int) -> float:
        return float(profile[start:stop] @ areas[start:stop] / max(1, areas[start:stop].sum()))

    profiles = measure_profile(current), measure_profile(prior)
    contrast, prior_contrast = (average_rings(profile, 0, 2) for profile in profiles)
    core, body, rim, outside = (
        average_rings(profiles[0] - profiles[1], *rings) for rings in ((0, 2), (2, 4), (3, 5), (5, 7))
    )
    scale = max(contrast, prior_contrast, float(current[region.is_context].std()))
    tolerance = max(MIN_DIFFERENCE * scale, MIN_Z_SCORE * _measure_noise(current - prior, region))
    if core > tolerance and core > 0.5 * contrast and core > 0.85 * body:
        is_distinct = core > current[region.is_context].std() and not _has_similar_mass(current, prior, region)
        return "new" if is_distinct else None, None
    size_ratio = 1.0
    if min(contrast, prior_contrast) > 0:
        area, prior_area = (
            (profile / peak).clip(0, 1)[: BACKGROUND_RINGS.start] @ areas[: BACKGROUND_RINGS.start]
            for profile, peak in zip(profiles, (contrast, prior_contrast), strict=True)
        )
        size_ratio = sqrt(prior_area / area)
    if max(body, rim) > tolerance and size_ratio < 1 - MIN_SIZE_CHANGE:
        return "larger", size_ratio
    if min(rim, outside) < -tolerance and size_ratio > 1 + MIN_SIZE_CHANGE:
        return "smaller", size_ratio
    # A small difference shows stability only where a change would have exceeded the noise.
    is_unchanged = max(map(abs, (core / 1.5, body, rim, outside))) < min(tolerance, 0.35 * scale)
    if is_unchanged and abs(size_ratio - 1) < 2 * MIN_SIZE_CHANGE:
        return "stable", size_ratio
    return None, None


def _has_similar_mass(current: Image, prior: Image, region: _Region) -> bool:
    """Return whether the prior shows the mass nearby. Tissue at another depth can move relative to it."""
    rows, columns = compute_mask_bounds(region.radii < 1.4)
    margin = round(MAX_PARALLAX_MM / PIXEL_MM)
    template = current[rows, columns]
    window = prior[tuple(slice(max(0, axis.start - margin), axis.stop + margin) for axis in (rows, columns))]
    correlations, covariances = (
        cv2.matchTemplate(window, template, method) for method in (cv2.TM_CCOEFF_NORMED, cv2.TM_CCOEFF)
    )
    return bool(((correlations > 0.8) & (covariances > 0.6 * template.var() * template.size)).any())


def _measure_noise(difference: Image, region: _Region) -> float:
    """Return the robust standard deviation of `difference` in the context, between the scales of core and finding."""
    weights = region.is_context.astype(np.float32)
    sides = (round(factor * region.radius_mm / PIXEL_MM) | 1 for factor in (1, 3.5))
    fine, coarse = (
        cv2.blur(difference * weights, (side, side)) / (cv2.blur(weights, (side, side)) + 1e-6) for side in sides
    )
    return 1.48 * float(np.median(np.abs(fine - coarse)[region.is_context]))


def _remove_gradient(image: Image, is_context: Mask) -> Image:
    """Subtract the plane that fits the context."""
    basis = np.dstack([*np.indices(image.shape), np.ones(image.shape)])
    coefficients = np.linalg.lstsq(basis[is_context], image[is_context])[0]
    return np.asarray(image - basis @ coefficients, np.float32)


def _compute_radii(finding: Finding, origin_mm: Points, side: int, radius_mm: float) -> Image:
    """Return a signed distance from the outline, scaled to 0 at the deepest point and 1 on the outline."""
    mask = rasterise_outline(finding.outline_mm, (side, side), PIXEL_MM, to_point(origin_mm)).view(np.uint8)
    cv2.circle(mask, (side // 2, side // 2), round(MIN_RADIUS_MM / PIXEL_MM), 1, cv2.FILLED)
    inside, outside = (cv2.distanceTransform(layer, cv2.DIST_L2, 5) for layer in (mask, 1 - mask))
    return np.asarray(1 - inside / inside.max() + outside * PIXEL_MM / radius_mm, np.float32)


def _crop_square(image: Image, center: NDArray[np.int_], half_side: int) -> Image:
    """Return the square around the pixel `center`, [x, y], with zeros outside the image."""
    to_image = np.column_stack([np.eye(2), center - half_side])
    flags = cv2.INTER_NEAREST | cv2.WARP_INVERSE_MAP
    return np.asarray(cv2.warpAffine(image, to_image, (2 * half_side + 1,) * 2, flags=flags), np.float32)
