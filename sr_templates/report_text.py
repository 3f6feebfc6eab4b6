"""Report text shared by the DICOM objects, the overview image, the command line and the console."""

from collections.abc import Sequence

from algorithms.findings import BreastAssessment, FindingPair
from algorithms.report import FINDING_TYPE_PLURALS, Report, format_view_name
from sr_templates.lesions import FindingInView, ReportedLesion, group_lesions

NOTICE = "From mammocad, which is not a certified medical device."
SIDES = {"R": "Right", "L": "Left"}
KINDS = {"mass": "mass", "calcification_cluster": "calcification cluster"}


def format_term(term: str) -> str:
    return "ill-defined" if term == "ill_defined" else term.replace("_", " ")


def format_headline(report: Report) -> str:
    """Format the status, band and decision, short enough for a worklist column."""
    if report.status == "not_analysed":
        return "not analysed"
    band = "" if report.band is None else f" band {report.band},"
    return f"{report.status},{band} {format_term(report.decision)}"


def get_suggested_birads(report: Report, breast: BreastAssessment) -> int | None:
    """Return the BI-RADS category, or None for categories 1 and 2 if the breast was not fully analysed."""
    is_withheld = breast.birads in (1, 2) and breast.laterality not in report.fully_analysed
    return None if is_withheld else breast.birads


def describe_breast(report: Report, breast: BreastAssessment) -> str:
    birads = get_suggested_birads(report, breast)
    parts = (
        "" if breast.laterality in report.fully_analysed else "not fully analysed",
        f"density {breast.density}" if breast.density else "",
        "" if breast.score is None else f"score {breast.score:.2f}",
        f"suggested BI-RADS {birads}" if birads else "",
    )
    return f"{SIDES[breast.laterality]} breast: {', '.join(filter(None, parts))}"


def describe_appearance(lesion: ReportedLesion) -> str:
    """Format the size, type and descriptors, such as `14 mm mass, irregular, spiculated`."""
    finding = lesion.occurrences[0].finding
    terms = [format_term(term) for term in (finding.shape, finding.margin, finding.morphology) if term]
    return ", ".join([f"{lesion.size_mm:.0f} mm {KINDS[finding.kind]}", *terms])


def describe_location(pair: FindingPair) -> str:
    if pair.quadrant is None:
        return f"{pair.depth} third"
    region = "central" if pair.quadrant == "central" else f"{format_term(pair.quadrant)} quadrant"
    return f"{region}, {pair.depth} third"


def describe_lesion(lesion: ReportedLesion) -> str:
    primary_finding = lesion.occurrences[0].finding
    names = [
        _format_occurrence(occurrence) + (" (not marked)" if lesion.number and not occurrence.shown else "")
        for occurrence in lesion.occurrences
    ]
    views = " and ".join(sorted(names))
    location = f"{views}, {describe_location(lesion.pair)}" if lesion.pair else views
    changes = [
        (_format_occurrence(occurrence), comparison.change if comparison else None)
        for occurrence in lesion.occurrences
        if occurrence.level == lesion.level
        for comparison in [occurrence.finding.comparison]
    ]
    parts = describe_appearance(lesion), location, describe_changes(changes)
    return f"{'; '.join(filter(None, parts))}; suspicion {primary_finding.malignancy:.2f}"


def _format_occurrence(occurrence: FindingInView) -> str:
    name = format_view_name(occurrence.view.laterality, occurrence.view.projection)
    return f"{name} slice {occurrence.slice.number}" if occurrence.slice else name


def describe_changes(changes: Sequence[tuple[str, str | None]]) -> str:
    """Format the (view name, change) items of one lesion. The views are named unless all have the same change."""
    if len({change for _, change in changes}) == 1:
        return f"{changes[0][1]} since the prior" if changes[0][1] else ""
    described = sorted((name, change) for name, change in changes if change)
    return f"{' and '.join(f'{change} in {name}' for name, change in described)} since the prior"


def describe_prior(report: Report) -> list[str]:
    """Return a line that names the prior exam and the views that could not be compared with it, or no line."""
    if report.prior is None:
        return []
    compared_uids = {view.current_uid for view in report.prior.views if view.is_registered}
    uncompared = [marked.view for marked in report.views if marked.view.uid not in compared_uids]
    names = ", ".join(dict.fromkeys(format_view_name(view.laterality, view.projection) for view in uncompared))
    return [f"Prior exam of {report.prior.study_date}" + (f"; not comparable: {names}" if names else "")]


def describe_models(report: Report) -> str:
    models = report.provenance
    return f"{models.name} {models.version} ({models.fingerprint})"


def list_positioning_faults(report: Report) -> list[str]:
    return [
        f"{format_view_name(marked.view.laterality, marked.view.projection)} positioning: {fault}"
        for marked in report.views
        for fault in marked.view.positioning
    ]


def list_omissions(report: Report) -> list[str]:
    """Return a line that names what the analyser does not compute, or no line. Its absence must not read as normal."""
    not_attempted = {kind for marked in report.views for kind in marked.view.not_attempted}
    is_omitted = {
        "band": report.band is None,
        "BI-RADS": not report.is_birads_disabled and all(breast.birads is None for breast in report.breasts),
        **{f"marks of {plural}": kind in not_attempted for kind, plural in FINDING_TYPE_PLURALS.items()},
    }
    names = [name for name, applies in is_omitted.items() if applies]
    return [f"Not computed: {', '.join(names)}"] if names and report.score is not None else []


def list_details(report: Report) -> list[str]:
    """Return the lines that follow the headline: reasons, breasts, shown lesions and positioning faults."""
    return [
        *report.reasons,
        *(describe_breast(report, breast) for breast in report.breasts),
        *(f"{lesion.name}: {describe_lesion(lesion)}" for lesion in group_lesions(report) if lesion.number),
        *describe_prior(report),
        *list_omissions(report),
        *list_positioning_faults(report),
    ]


def list_summary_sentences(report: Report) -> list[str]:
    """Return the whole report as sentences, for a viewer that displays only an object's text."""
    score = "" if report.score is None else f" (score {report.score:.2f})"
    return [
        f"{line.rstrip('.')}." for line in (f"Exam {format_headline(report)}{score}", *list_details(report), NOTICE)
    ]
