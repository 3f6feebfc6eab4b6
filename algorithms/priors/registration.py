"""Registration of a view to the same view of a prior exam: an affine transform, then smooth demons."""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np
import SimpleITK as sitk  # noqa: N813

from algorithms.anatomy.breast import segment_by_otsu
from algorithms.geometry import Image, Mask, Points, rasterise_outline
from algorithms.mammogram import Mammogram
from algorithms.methods import MethodSelection
from algorithms.models import ModelRepository
from algorithms.view import CannotAnalyseError, ViewContext

PIXEL_MM = 0.4
AFFINE_PIXEL_MM = 3.2
DEMONS_LEVELS = ((3.2, 30), (1.6, 20))  # pixel size in millimetres, iterations
FIELD_SIGMA_PIXELS = 1.875  # of the displacement field's smoothing, at each level
MAX_SCALE = 1.4  # between two compressions of one breast
SKIN_MARGIN_MM = 2.5  # the skin line correlates between any two breasts


class ComparableView:
    """A view at PIXEL_MM with its breast mask. It uses no model, so that it is the same under every analyser."""

    def __init__(self, mammogram: Mammogram) -> None:
        self.mammogram = mammogram
        self.context = ViewContext(mammogram, MethodSelection.from_choices(()), ModelRepository())
        self.image = self.context.get_image(PIXEL_MM)
        outline_mm = segment_by_otsu(self.context)
        if len(outline_mm) < 3:
            raise CannotAnalyseError("no breast was found")
        self.mask = rasterise_outline(outline_mm, self.image.shape, PIXEL_MM)

    @cached_property
    def interior(self) -> Mask:
        distances = cv2.distanceTransform(self.mask.view(np.uint8), cv2.DIST_L2, 3)
        return np.asarray(distances * PIXEL_MM > SKIN_MARGIN_MM)

    @cached_property
    def texture(self) -> Image:
        """The structures of about 2 to 10 mm at unit local variance, which removes the vendor's grey scale."""
        band = blur_within(self.image, self.interior, 0.6) - blur_within(self.image, self.interior, 3)
        return np.asarray(band / np.sqrt(blur_within(band**2, self.interior, 5) + 1e-6) * self.interior, np.float32)


@dataclass(frozen=True, eq=False)
class Registration:
    positions: Image  # (rows, columns, 2): for each pixel of the current view, [x, y] in the prior view, in pixels
    correlation: float  # of the two textures where both views have tissue

    def warp_image(self, prior_image: Image | Mask) -> Image:
        """Resample an image of the prior view onto the current view. It is 0 outside the prior's field."""
        x, y = np.moveaxis(self.positions, 2, 0)
        return np.asarray(cv2.remap(prior_image.astype(np.float32), x, y, cv2.INTER_LINEAR), np.float32)

    def map_points(self, points_mm: Points) -> Points:
        """Convert millimetres in the current view to millimetres in the prior view."""
        columns, rows = (points_mm / PIXEL_MM).astype(int).clip(0, np.array(self.positions.shape[1::-1]) - 1).T
        return np.asarray((self.positions[rows, columns] + 0.5) * PIXEL_MM, np.float64)


def register_view(current: ComparableView, prior: ComparableView) -> Registration | None:
    """Return None if the breasts' outlines differ by more than a change in compression explains."""
    affine = _fit_affine(current, prior)
    scales = np.linalg.svd(np.reshape(affine.GetMatrix(), (2, 2)), compute_uv=False)
    if not 1 / MAX_SCALE < scales.min() <= scales.max() < MAX_SCALE:
        return None
    transform = sitk.CompositeTransform([affine, _fit_demons(current, prior, affine)])
    grid = _to_itk_image(current.image, DEMONS_LEVELS[-1][0])
    field = sitk.TransformToDisplacementField(
        transform, sitk.sitkVectorFloat32, grid.GetSize(), grid.GetOrigin(), grid.GetSpacing()
    )
    displacements = cv2.resize(sitk.GetArrayFromImage(field), current.image.shape[::-1]) / PIXEL_MM
    positions = (np.dstack([*np.indices(current.image.shape, np.float32)[::-1]]) + displacements).astype(np.float32)
    unscored = Registration(positions, 0)
    overlap = current.interior & (unscored.warp_image(prior.interior) > 0.99)
    correlation = compute_correlation(current.texture[overlap], unscored.warp_image(prior.texture)[overlap])
    return Registration(positions, correlation)


def blur_within(image: Image, mask: Mask, sigma_mm: float) -> Image:
    """Return the Gaussian-weighted mean of the pixels in `mask`, for an image at PIXEL_MM."""
    weights = mask.astype(np.float32)
    total, weight = (cv2.GaussianBlur(layer, (0, 0), sigma_mm / PIXEL_MM) for layer in (image * weights, weights))
    return np.asarray(total / (weight + 1e-6), np.float32)


def compute_correlation(first: Image, second: Image) -> float:
    """Return Pearson's correlation, or 0 if either array is empty or constant."""
    is_defined = first.size > 1 and first.std() > 0 and second.std() > 0
    return float(np.corrcoef(first.ravel(), second.ravel())[0, 1]) if is_defined else 0.0


def _fit_affine(current: ComparableView, prior: ComparableView) -> sitk.AffineTransform:
    fixed, moving = (
        _to_itk_image(view.mask * (1 + view.image / view.image[view.mask].mean()), AFFINE_PIXEL_MM)
        for view in (current, prior)
    )
    # The nipple is in both views, while the amount of tissue at the chest wall varies with positioning.
    fixed_apex, moving_apex = _locate_apex(current), _locate_apex(prior)
    affine = sitk.AffineTransform((1, 0, 0, 1), (moving_apex - fixed_apex).tolist(), (fixed_apex * (0.5, 1)).tolist())
    method = sitk.ImageRegistrationMethod()
    method.SetNumberOfWorkUnits(1)  # the order of a parallel sum would make the result depend on the machine
    method.SetMetricAsCorrelation()
    method.SetInterpolator(sitk.sitkLinear)
    method.SetOptimizerAsRegularStepGradientDescent(2.0, 1e-3, 60, relaxationFactor=0.7)
    method.SetOptimizerScalesFromPhysicalShift()
    method.SetInitialTransform(affine)
    method.Execute(fixed, moving)
    return affine


def _fit_demons(current: ComparableView, prior: ComparableView, affine: sitk.Transform) -> sitk.Transform:
    field = None
    for pixel_mm, iteration_count in DEMONS_LEVELS:
        fixed, moving = (_to_itk_image(view.texture + view.mask, pixel_mm) for view in (current, prior))
        demons = sitk.FastSymmetricForcesDemonsRegistrationFilter()
        demons.SetNumberOfWorkUnits(1)
        demons.SetNumberOfIterations(iteration_count)
        demons.SetStandardDeviations(FIELD_SIGMA_PIXELS)
        initial = () if field is None else (sitk.Resample(field, fixed, useNearestNeighborExtrapolator=True),)
        field = demons.Execute(fixed, sitk.Resample(moving, fixed, affine), *initial)
    return sitk.DisplacementFieldTransform(field)


def _locate_apex(view: ComparableView) -> Points:
    """Return the breast's depth, and the mean height of its anterior half."""
    rows, columns = np.nonzero(view.mask)
    return np.asarray(np.array([columns.max(), rows[columns >= columns.max() / 2].mean()]) * PIXEL_MM)


def _to_itk_image(image: Image, pixel_mm: float) -> sitk.Image:
    size = np.maximum(4, np.round(np.array(image.shape[::-1]) * PIXEL_MM / pixel_mm)).astype(int)
    itk_image = sitk.GetImageFromArray(cv2.resize(image.astype(np.float32), tuple(size), interpolation=cv2.INTER_AREA))
    spacing_mm = np.array(image.shape[::-1]) * PIXEL_MM / size
    itk_image.SetSpacing(spacing_mm.tolist())
    itk_image.SetOrigin((spacing_mm / 2).tolist())
    return itk_image
