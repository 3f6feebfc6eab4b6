"""Classify a DICOM object: whether it is a mammogram, and its image type."""

import re
from typing import Literal

from pydicom import Dataset, uid

from node.images.parsing import HOLOGIC_PAYLOAD_GROUP
from node.images.views import ViewPosition, names_projection
from sr_templates.attributes import (
    get_code_string,
    get_frame_attributes,
    get_integer,
    get_items,
    get_number,
    get_sop_uid,
    get_text,
    get_texts,
)

type ImageType = Literal["presentation", "raw", "synthetic", "tomosynthesis", "contrast", "biopsy"]
type TomosynthesisForm = Literal["slices", "slabs", "projections", "proprietary", "rendering"]

RAW_CLASSES = (uid.DigitalMammographyXRayImageStorageForProcessing, uid.DigitalXRayImageStorageForProcessing)
PROJECTION_CLASSES = (
    uid.BreastProjectionXRayImageStorageForPresentation,
    uid.BreastProjectionXRayImageStorageForProcessing,
)
TOMOSYNTHESIS_CLASSES = (uid.BreastTomosynthesisImageStorage, *PROJECTION_CLASSES)
CT_CLASSES = (uid.CTImageStorage, uid.EnhancedCTImageStorage)
MAMMOGRAM_CLASSES = (
    uid.DigitalMammographyXRayImageStorageForPresentation,
    uid.DigitalMammographyXRayImageStorageForProcessing,
    *TOMOSYNTHESIS_CLASSES,
)
RADIOGRAPH_CLASSES = (
    uid.ComputedRadiographyImageStorage,
    uid.DigitalXRayImageStorageForPresentation,
    uid.DigitalXRayImageStorageForProcessing,
)
AMBIGUOUS_CLASSES = (*RADIOGRAPH_CLASSES, uid.SecondaryCaptureImageStorage)
RADIOGRAPHY_MODALITIES = ("CR", "DX", "RG", "OT", "SC", "")

BREAST_CODES = ("76752008", "T-04000", "80248007", "T-04030", "73056007", "T-04020", "63762007", "T-04080")
BREAST_PATTERN = re.compile(r"BREAST(?!\W?BONE)|MAMM[AO]")
ANATOMY_KEYWORDS = ("BodyPartExamined", "OrganExposed", "PositionerType", "AcquisitionDeviceProcessingDescription")

# Values of Image Type (PS3.3 C.8.11.7.1.4, and older vendor conventions). The first match applies.
IMAGE_TYPE_PATTERNS: dict[ImageType, str] = {
    "biopsy": r"STEREO|SCOUT|PREFIRE|POSTFIRE|POSTBIOPSY|POSTMARKER",
    "contrast": r"(PRE|POST)_CONTRAST|(LOW|HIGH)_ENERGY|SUBTRACTION|ADDITION|RECOMBINED",
    "synthetic": r"GENERATED_2D|INSIGHT_2D|^DERIVED.*TOMO_2D",  # an ORIGINAL TOMO_2D is a conventional exposure
    "tomosynthesis": r"TOMO(?!_2D)|VOLUME|DBT",
}
SYNTHETIC_BRAND_PATTERN = re.compile(
    r"(?<![A-Z])([CS][-_]VIEW|V[-_]PREVIEW|(INTELLIGENT|INSIGHT|SYNTHETIC|SYNTHESI[SZ]ED|GENERATED)[-_ ]2D)(?![A-Z])"
)
TOMOSYNTHESIS_PATTERN = re.compile(r"(?<![A-Z])(TOMO(SYN[A-Z]*)?|DBT)(?![A-Z])")
SLAB_THICKNESS_RANGE_MM = (2.5, 15.0)  # a larger Slice Thickness is that of the whole breast


def get_sop_class_uid(dataset: Dataset) -> str:
    return get_sop_uid(dataset, "Class")


def is_mammogram(dataset: Dataset, position: ViewPosition) -> bool:
    """Return whether the object belongs in the exam's report, as an analysed image or with an exclusion reason.

    Plate readers, film scanners and some tomosynthesis modalities use SOP classes that are not specific to mammography.
    """
    sop_class_uid, modality = get_sop_class_uid(dataset), get_code_string(dataset, "Modality")
    if sop_class_uid in MAMMOGRAM_CLASSES:
        return True
    if modality == "MG":
        return sop_class_uid in (*AMBIGUOUS_CLASSES, *CT_CLASSES) or "Rows" in dataset
    if sop_class_uid in RADIOGRAPH_CLASSES:
        return position.projection in ("CC", "MLO") or _names_breast(dataset)
    is_radiograph = _is_secondary_capture(dataset) and modality in RADIOGRAPHY_MODALITIES
    return is_radiograph and position.projection is not None and _names_breast(dataset)


def is_document(dataset: Dataset) -> bool:
    """Return whether the object is a scanned form, a colour screen capture or another program's score map."""
    is_colour = not get_code_string(dataset, "PhotometricInterpretation").startswith("MONOCHROME")
    is_form = get_code_string(dataset, "ConversionType") in ("SD", "DRW") or get_integer(dataset, "BitsAllocated") == 1
    is_capture = _is_secondary_capture(dataset) and "PhotometricInterpretation" in dataset and (is_colour or is_form)
    return is_capture or get_sop_class_uid(dataset) == uid.ParametricMapStorage


def get_image_type(dataset: Dataset) -> ImageType:
    type_values = " ".join(get_texts(dataset, "ImageType")).upper()
    matched_type = next(
        (image_type for image_type, pattern in IMAGE_TYPE_PATTERNS.items() if re.search(pattern, type_values)), None
    )
    if get_integer(dataset, "NumberOfFrames", 1) > 1 and matched_type in (None, "synthetic"):
        return "tomosynthesis"
    if matched_type:
        return matched_type
    descriptions = ("SeriesDescription", "AcquisitionDeviceProcessingDescription")
    if any(SYNTHETIC_BRAND_PATTERN.search(get_code_string(dataset, keyword)) for keyword in descriptions):
        return "synthetic"
    if _has_tomosynthesis_attributes(dataset) or _has_tomosynthesis_description(dataset):
        return "tomosynthesis"
    is_raw = (
        get_sop_class_uid(dataset) in RAW_CLASSES
        or get_code_string(dataset, "PresentationIntentType") == "FOR PROCESSING"
    )
    return "raw" if is_raw else "presentation"


def get_tomosynthesis_form(dataset: Dataset) -> TomosynthesisForm:
    """Classify an image of the type "tomosynthesis". A rendering, such as a rotating projection, has no slices."""
    sop_class_uid, description = get_sop_class_uid(dataset), get_code_string(dataset, "SeriesDescription")
    type_values = " ".join(get_texts(dataset, "ImageType")[2:]).upper()
    is_projection_class = sop_class_uid in (*PROJECTION_CLASSES, *RAW_CLASSES)
    if is_projection_class or "PROJ" in type_values or "PROJECTION" in description:
        return "projections"
    if _has_proprietary_payload(dataset):
        return "proprietary"
    is_declared_volume = sop_class_uid == uid.BreastTomosynthesisImageStorage or re.search("TOMO|VOLUME", type_values)
    if get_integer(dataset, "NumberOfFrames", 1) > 1 and (not is_declared_volume or re.search("_[23]D", type_values)):
        return "rendering"
    thickness_mm = get_number(get_frame_attributes(dataset, "PixelMeasuresSequence"), "SliceThickness") or 0
    is_named_slab = re.search("MAXIMUM|MEAN", type_values) or re.search(r"SLAB|3DQUORUM|SMART ?SLICE", description)
    is_thick = SLAB_THICKNESS_RANGE_MM[0] < thickness_mm <= SLAB_THICKNESS_RANGE_MM[1]
    return "slabs" if is_named_slab or is_thick else "slices"


def _is_secondary_capture(dataset: Dataset) -> bool:
    """The UIDs of the multi-frame classes extend that of Secondary Capture Image Storage by one component."""
    return f"{get_sop_class_uid(dataset)}.".startswith(f"{uid.SecondaryCaptureImageStorage}.")


def _names_breast(dataset: Dataset) -> bool:
    regions = get_items(dataset, "AnatomicRegionSequence") + get_items(dataset, "PrimaryAnatomicStructureSequence")
    texts = [get_code_string(region, "CodeMeaning") for region in regions]
    texts += [get_code_string(dataset, keyword) for keyword in ANATOMY_KEYWORDS]
    is_coded = any(get_text(region, "CodeValue") in BREAST_CODES for region in regions)
    return is_coded or any(map(BREAST_PATTERN.search, texts))


def _has_proprietary_payload(dataset: Dataset) -> bool:
    """Hologic stores a volume in private elements of a Secondary Capture, whose Pixel Data is only a preview."""
    is_hologic = "HOLOGIC" in get_code_string(dataset, "Manufacturer")
    has_payload_group = any(tag.group == HOLOGIC_PAYLOAD_GROUP for tag in list(dataset.keys()))
    return get_sop_class_uid(dataset) == uid.SecondaryCaptureImageStorage and (is_hologic or has_payload_group)


def _has_tomosynthesis_attributes(dataset: Dataset) -> bool:
    """Fuji marks a slice only with Volumetric Properties and a Concatenation UID. Siemens uses the CT class."""
    return (
        get_sop_class_uid(dataset) in (*TOMOSYNTHESIS_CLASSES, *CT_CLASSES)
        or get_code_string(dataset, "VolumetricProperties") in ("VOLUME", "SAMPLED", "MIXED")
        or get_code_string(dataset, "VolumeBasedCalculationTechnique") == "TOMOSYNTHESIS"
        or bool(get_text(dataset, "ConcatenationUID"))
        or _has_proprietary_payload(dataset)
    )


def _has_tomosynthesis_description(dataset: Dataset) -> bool:
    """Ignore the name of a combined procedure, such as SCREENING W TOMO, which its conventional images have too."""
    description = get_code_string(dataset, "SeriesDescription")
    if not TOMOSYNTHESIS_PATTERN.search(description) or re.search(r"2D|COMBO", description):
        return False
    names_content = re.search(r"RECON|PROJ|SLICE|SLAB|PLANE", description) is not None
    return names_content or names_projection(description) or _is_secondary_capture(dataset)
