"""The overview image as a Secondary Capture, for viewers that display only images."""

from highdicom.sc import SCImage
from pydicom import Dataset

from sr_templates import attributes, report_text, sanitise
from sr_templates.encoding import create_reference_item
from sr_templates.overview import RgbImage
from sr_templates.revision import ReportRevision


def build_secondary_capture(revision: ReportRevision, overview: RgbImage) -> Dataset:
    image = SCImage(
        pixel_array=overview,
        photometric_interpretation="RGB",
        bits_allocated=8,
        coordinate_system="PATIENT",
        patient_orientation=("P", "F"),
        study_instance_uid=revision.study_uid,
        **revision.get_instance_arguments("capture"),
    )
    image.PatientOrientation = []  # highdicom requires a value, but a montage has no orientation
    image.Laterality = ""
    del image.DateOfSecondaryCapture, image.TimeOfSecondaryCapture  # highdicom sets these from the system clock
    # The overview blanks the background, but not text over the breast. The attribute is absent where it is unknown.
    shown_headers = [source.header for source, _ in revision.analysed]
    annotation_flags = {attributes.get_code_string(header, "BurnedInAnnotation") for header in shown_headers}
    if "YES" in annotation_flags or annotation_flags <= {"NO"}:
        image.BurnedInAnnotation = "YES" if "YES" in annotation_flags else "NO"
    image.update(sanitise.read_lossy_compression(shown_headers))
    image.SourceImageSequence = [create_reference_item(source.reference) for source in revision.sources]
    image.DerivationDescription = report_text.NOTICE
    image.ImageComments = sanitise.to_single_line(" ".join(report_text.list_summary_sentences(revision.report)), 10240)
    return image
