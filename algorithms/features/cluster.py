"""Features of a calcification cluster: its spatial distribution, and its individual calcifications."""

import cv2
import numpy as np
from scipy import ndimage
from scipy.spatial.distance import pdist

from algorithms.features.intensity import compute_zernike_moments
from algorithms.features.region import Region
from algorithms.features.shape import compute_diameters_mm, measure_shape, sample_image
from algorithms.geometry import Points, compute_area_mm2, compute_convex_hull, compute_perimeter_mm, resample_outline
from algorithms.statistics import EPSILON, NamedValues, compute_named_statistics
from algorithms.view import cache_per_instance

SPOT_RADIUS_MM = 0.25  # gives the convex hull of one or two centres a non-zero area
WINDOW_MM = 1.0
SPREAD_STATISTICS = ("total", "mean", "std", "max", "min")
DENSITY_SIDE = 64
DENSITY_ORDERS = range(5)


def _get_centres_mm(region: Region) -> Points:
    """Return the calcifications' centres, or the region's centre if it has none."""
    return region.spots_mm if len(region.spots_mm) else np.array([region.mask.shape[::-1]]) * region.pixel_mm / 2


@cache_per_instance
def measure_cluster(region: Region) -> NamedValues:
    """Measure the geometry of the calcifications' centres."""
    points_mm = _get_centres_mm(region)
    outline_mm = compute_convex_hull(points_mm, SPOT_RADIUS_MM)
    area, perimeter = compute_area_mm2(outline_mm), compute_perimeter_mm(outline_mm)
    width, length = compute_diameters_mm(outline_mm)
    edge = resample_outline(outline_mm, 64)
    radii = np.linalg.norm(edge - edge.mean(axis=0), axis=1)
    deviations = radii / radii.mean() - 1
    # Shen et al. 1994: each moment's root, relative to the mean radius.
    moments = {order: np.mean(deviations**order) ** (1 / order) for order in (2, 4, 6)}
    values = {
        "count": len(region.spots_mm),
        "area": area,
        "perimeter": perimeter,
        "compactness": perimeter**2 / (4 * np.pi * area),
        "density": len(region.spots_mm) / area,
        "max_diameter": length,
        "min_diameter": width,
        "roughness": moments[4] - moments[2],
        **{f"moment_{order}": moment for order, moment in moments.items()},
        **compute_named_statistics(
            np.linalg.norm(points_mm - points_mm.mean(axis=0), axis=1), SPREAD_STATISTICS, "radius_"
        ),
        **compute_named_statistics(pdist(points_mm), ("mean", "std"), "pair_distance_"),
        "relative_area": area / np.prod(region.view_extent_mm),
    }
    length_names = ("radius_mean", "radius_std", "pair_distance_mean")
    return values | {f"relative_{name}": values[name] / np.hypot(*region.view_extent_mm) for name in length_names}


def measure_spatial_density(region: Region) -> NamedValues:
    """Measure a kernel density estimate of the centres, on a grid that scales with their spread."""
    offsets = _get_centres_mm(region) - _get_centres_mm(region).mean(axis=0)
    half_width_mm = 1.5 * max(np.linalg.norm(offsets, axis=1).max(), 1.0)
    counts, _, _ = np.histogram2d(offsets[:, 1], offsets[:, 0], DENSITY_SIDE, [[-half_width_mm, half_width_mm]] * 2)
    density = ndimage.gaussian_filter(counts, DENSITY_SIDE / 16)
    density_shape = measure_shape(
        Region((density / density.max()).astype(np.float32), density > density.max() / 4, 1.0)
    )
    values = {
        "eccentricity": density_shape["ellipse_eccentricity"],
        "scatterness": density_shape["solidity"],
        "roughness": density_shape["radius_variation"],
    }
    for (order, repetition), moment in compute_zernike_moments(density, DENSITY_ORDERS).items():
        values[f"zernike_{order}_{-repetition}"] = moment.imag
        values[f"zernike_{order}_{repetition}"] = moment.real  # at repetition 0, in place of a sine part that is 0
    return values


def measure_centres(region: Region) -> NamedValues:
    """Measure the grey values at each centre, and in a window of WINDOW_MM around it."""
    offsets_mm = np.linspace(-WINDOW_MM / 2, WINDOW_MM / 2, 5)
    window = np.stack(np.meshgrid(offsets_mm, offsets_mm), axis=-1).reshape(-1, 2)
    grey_values = sample_image(region.pixels, _get_centres_mm(region)[:, None] + window, region.pixel_mm)
    centre_statistics = compute_named_statistics(grey_values[:, len(window) // 2], ("mean", "min", "max", "std"))
    return centre_statistics | compute_named_statistics(grey_values.mean(axis=1), ("min", "std"), "window_")


def measure_spots(region: Region) -> NamedValues:
    """Measure the area, grey value and contrast of the mask's connected components."""
    _, labels = cv2.connectedComponents(region.mask.view(np.uint8))
    component_indices = labels[region.mask].astype(np.intp) - 1
    sizes = np.bincount(component_indices)
    # The mean of the unmasked pixels nearby, so that neighbouring spots do not count as background.
    sigma = WINDOW_MM / 2 / region.pixel_mm
    unmasked = (~region.mask).astype(np.float32)
    total, weight = (
        cv2.GaussianBlur(image, (0, 0), sigma)[region.mask] for image in (region.pixels * unmasked, unmasked)
    )
    grey_values, backgrounds = (
        np.bincount(component_indices, values) / sizes for values in (region.grey_values, total / (weight + EPSILON))
    )
    areas = sizes * region.pixel_mm**2
    return {
        **compute_named_statistics(areas, SPREAD_STATISTICS, "area_"),
        "area_share": areas.sum() / measure_cluster(region)["area"],
        **compute_named_statistics(grey_values, SPREAD_STATISTICS, "grey_"),
        **compute_named_statistics(grey_values - backgrounds, SPREAD_STATISTICS, "contrast_"),
    }
