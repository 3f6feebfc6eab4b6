"""Small tomosynthesis volumes as DICOM data sets, and methods that search them without a network."""

from copy import deepcopy

import cv2
import numpy as np
from pydicom import dcmwrite, uid
from pydicom.encaps import encapsulate

from algorithms.methods import MethodSelection
from algorithms.pipeline import Pipeline
from algorithms.view import LesionCandidate
from node.demo import tomosynthesis
from tests.support import dicom, factories, pixel_encodings

SHAPE, SPACING_MM, SLICE_COUNT = (400, 320), 0.2, 30
MASS_AT, MASS_RADIUS_MM = (0.45, 0.55), 4.0


def create_mass_layer(mass_at=MASS_AT):
    y, x = (np.mgrid[: SHAPE[0], : SHAPE[1]] + 0.5) * SPACING_MM
    center_mm = np.multiply(mass_at, SHAPE[::-1]) * SPACING_MM
    return np.float32(0.35) * (np.hypot(x - center_mm[0], y - center_mm[1]) < MASS_RADIUS_MM)


def create_volume(laterality="L", view="CC", *, masses=None, slice_count=SLICE_COUNT, seed=0, **attributes):
    """Return a multi-frame volume. `masses` maps a frame number to a position, as fractions of the upright view."""
    image = dicom.create_mammogram(laterality, view, shape=SHAPE, spacing_mm=SPACING_MM, seed=seed)
    layers = {number - 1: create_mass_layer(mass_at) for number, mass_at in (masses or {}).items()}
    upright = image.pixel_array[:, :: 1 if laterality == "L" else -1] / np.float32(4095)
    tissue = cv2.GaussianBlur(upright, (0, 0), 2)
    layers[slice_count // 2] = layers.get(slice_count // 2, 0) + np.float32(0.7) * tissue
    rng = np.random.default_rng([seed, *f"{laterality}{view}".encode()])
    slices = tomosynthesis.render_slices(layers, slice_count, SPACING_MM, rng)
    volume = tomosynthesis.create_volume(image, (pixels[:, :: 1 if laterality == "L" else -1] for pixels in slices))
    return dicom.update_attributes(volume, **attributes)


def create_volume_exam(masses=None, **options):
    """Return the four standard views as volumes. `masses` are in the left breast."""
    return [
        create_volume(side, view, masses=masses if side == "L" else None, **options)
        for side, view in dicom.STANDARD_VIEWS
    ]


def create_synthetic_views(**options):
    return dicom.create_exam(ImageType=["DERIVED", "PRIMARY", "TOMOSYNTHESIS", "GENERATED_2D"], **options)


def set_frames(volume, pixels):
    return pixel_encodings.set_pixels(volume, pixels, volume.BitsStored)


def reorder_frames(volume, order):
    """Store the frames of `volume` with the indices `order`, each with its own position."""
    volume.PerFrameFunctionalGroupsSequence = [volume.PerFrameFunctionalGroupsSequence[index] for index in order]
    return set_frames(volume, volume.pixel_array[list(order)])


def split_into_files(volume, sop_class_uid=uid.DigitalMammographyXRayImageStorageForPresentation):
    """Return a series of single-frame images, one for each frame of `volume`."""
    template, shared = deepcopy(volume), volume.SharedFunctionalGroupsSequence[0]
    del template.SharedFunctionalGroupsSequence, template.PerFrameFunctionalGroupsSequence, template.PixelData
    for element in shared:
        template.update(element.value[0])
    template.ImageLaterality = template.pop("FrameLaterality").value
    template.SOPClassUID = template.file_meta.MediaStorageSOPClassUID = sop_class_uid
    images = []
    for number, (pixels, group) in enumerate(
        zip(volume.pixel_array, volume.PerFrameFunctionalGroupsSequence, strict=True), 1
    ):
        image = deepcopy(template)
        image.set_pixel_data(pixels, "MONOCHROME2", volume.BitsStored)
        image.update(group.PlanePositionSequence[0])
        images.append(dicom.update_attributes(image, InstanceNumber=number))
    return images


def write_volume(volume, path, syntax, fragments=1):
    if syntax not in pixel_encodings.ENCODERS:
        return pixel_encodings.write_dataset(volume, path, syntax)
    streams = [pixel_encodings.ENCODERS[syntax](pixels, 16) for pixels in volume.pixel_array]
    return write_streams(volume, path, syntax, streams, fragments)


def write_streams(volume, path, syntax, streams, fragments=1):
    """Write `volume` with one compressed stream for each frame."""
    volume.PixelData = encapsulate(list(map(bytes, streams)), fragments_per_frame=fragments, has_bot=False)
    volume["PixelData"].VR, volume.file_meta.TransferSyntaxUID = "OB", syntax
    dcmwrite(path, volume, enforce_file_format=True)
    return path


def find_bright_masses(view):
    """Return a candidate for each blob that is much brighter than its surroundings. A blurred one scores lower."""
    image = view.get_image(0.4)
    contrast = cv2.GaussianBlur(image, (0, 0), 2) - cv2.medianBlur((image * 255).astype(np.uint8), 61) / 255
    is_inside = cv2.erode(view.get_tissue_mask(0.4).view(np.uint8), np.ones((25, 25), np.uint8), borderValue=0)
    slope = cv2.dilate(np.hypot(*np.gradient(image)), np.ones((7, 7), np.uint8))
    _, labels, boxes, centers = cv2.connectedComponentsWithStats((contrast > 0.2) * is_inside)
    return [
        LesionCandidate(view, "mass", tuple((center + 0.5) * 0.4), tuple(box[2:4] * 0.4), score)
        for label, (box, center) in enumerate(zip(boxes[1:], centers[1:], strict=True), 1)
        for score in [min(0.9, 7 * float(slope[labels == label].max()))]
    ]


class _BrightMassMethods(MethodSelection):
    def __getitem__(self, stage):
        replacements = {
            "masses": find_bright_masses,
            "calcifications": lambda _: np.empty((0, 3)),
            "contour": lambda lesion: factories.create_ellipse(lesion.center_mm, lesion.extent_mm),
            "pectoral": lambda _: None,
            "density": lambda breast: "a" if type(breast.views[0].mammogram).__name__ == "Volume" else "c",
        }
        return replacements.get(stage.name) or super().__getitem__(stage)


def create_pipeline():
    """Return the real pipeline without networks. Its density is "a" from a volume and "c" from a 2D image."""
    choices = ["breast=otsu", "mass-malignancy=detector", "shape=none", "margin=none"]
    pipeline = Pipeline(choices)
    pipeline.methods = _BrightMassMethods.from_choices(choices)
    pipeline.operating_point = factories.OPERATING_POINT
    return pipeline
