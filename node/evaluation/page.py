"""Render the comparison of one or more runs as one HTML page."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from algorithms.evaluation.curves import compute_auc, compute_confusion_matrix, compute_roc
from algorithms.evaluation.metrics import FALSE_POSITIVE_RATES, SPECIFICITY_PERCENTAGES, ImageGroup, Metric, RocData
from algorithms.findings import DENSITIES
from algorithms.labelled import Case
from node.evaluation import gallery
from node.evaluation.runs import NOT_PROVIDED, Comparison
from node.html_report import COLOURS, HtmlReport

TARGET_NAMES = {
    "mass": "masses",
    "cancer": "cancers",
    "cluster": "calcification clusters",
    "calcification": "calcifications",
}
ROC_TITLES = {"cancer": "Cancer per breast", "suspicious": "BI-RADS 4-6 versus 1-2", "malignancy": "Malignancy"}
ROC_STATISTIC_TITLES = {"auc": "AUC", "specificity@95": "specificity at 95% sensitivity"} | {
    f"sensitivity@specificity{percentage}": f"sensitivity at {percentage}% specificity"
    for percentage in SPECIFICITY_PERCENTAGES
}
METRIC_TITLES = {
    "breast_overlap": "Breast outline, IoU",
    "pectoral_overlap": "Pectoral muscle, IoU",
    "density_kappa": "Density a to d, linear kappa",
    "dense_or_not_error": "Dense versus non-dense, error rate",
    "birads_mae": "BI-RADS, mean absolute error",
    "shape_accuracy": "Shape, accuracy",
    "margin_accuracy": "Margin, accuracy",
    "morphology_accuracy": "Morphology, accuracy",
    "overlap": "Lesion outline, IoU",
    **{
        f"{name}_{statistic}": f"{title}, {statistic_title}"
        for name, title in ROC_TITLES.items()
        for statistic, statistic_title in ROC_STATISTIC_TITLES.items()
    },
    **{
        f"{target}_sensitivity@{rate}": f"{TARGET_NAMES[target].capitalize()}, sensitivity at {rate} FP per image"
        for target, rates in FALSE_POSITIVE_RATES.items()
        for rate in rates
    },
}
# Subgroups are compared only on these metrics, to limit spurious differences from multiple comparisons.
KEY_METRICS = (
    "mass_sensitivity@0.5",
    "cancer_sensitivity@0.3",
    "calcification_sensitivity@5",
    "cancer_auc",
    "dense_or_not_error",
    "pectoral_overlap",
)
LINE_STYLES = ("-", "--", "-.")  # so that a curve stays visible where it coincides with another
METHOD_TEXT = (
    "A mark is a true positive if its centre lies in a lesion's box; a second mark on that lesion is a false "
    "positive (FP). A missing prediction counts as the worst possible one. Parentheses give 95% confidence intervals "
    "from 1,000 bootstrap resamples of patients. Sources are not pooled, because their prevalence differs."
)
DIFFERENCE_TEXT = (
    "Both runs are measured on the same resamples of patients. The intervals are not adjusted for multiple comparisons."
)


def render_page(comparison: Comparison) -> str:
    cases = {case for run in comparison.runs for case in run.evaluated_cases}
    patient_count = len({case.patient_key for case in cases})
    page = HtmlReport("Evaluation", f"{comparison.title}: {len(cases):,} images of {patient_count:,} patients")
    for warning in comparison.warnings:
        page.add_verdict(warning, passed=False)
    page.add_paragraph(METHOD_TEXT)
    for source in sorted({source for run in comparison.runs for source in run.image_groups}):
        _add_source(page, comparison, source)
    for run in comparison.runs:
        for (source, kind), group in run.lesion_groups.items():
            if group.metrics:
                page.add_heading(f"{source}: {kind.replace('_', ' ')} classification from labelled boxes")
                _add_metric_tables(page, comparison, f"{source}.{kind}", group.metrics)
                if group.roc_data.has_both_classes:
                    _add_roc_plot(page, comparison, "malignancy", {run.name: group.roc_data})
    for run in comparison.runs:
        for models in run.provenances:
            title = f"Models: {models.name} {models.version}, fingerprint {models.fingerprint}"
            page.add_heading(_qualify_title(comparison, run.name, title))
            page.add_table(("Stage", "Method"), models.methods.items())
    return page.render_html()


def _add_source(page: HtmlReport, comparison: Comparison, source: str) -> None:
    groups = {run.name: run.image_groups[source] for run in comparison.runs if source in run.image_groups}
    first_group = next(iter(groups.values()))  # the labels, and so the curves that they define, are those of all runs
    page.add_heading(source)
    if not (names := dict.fromkeys(name for group in groups.values() for name in group.metrics)):
        page.add_paragraph("Its labels define no metric.")
        return
    if len(comparison.runs) == 1:
        page.add_metric_tiles(
            (METRIC_TITLES[name], f"{metric.value:.2f}", f"n = {metric.count:,}")
            for name, metric in _get_key_metrics(first_group).items()
        )
    _add_metric_tables(page, comparison, source, names)
    for target in first_group.froc_curves:
        if providers := {name: group for name, group in groups.items() if target in group.outputs}:
            _add_froc_plot(page, comparison, target, providers)
    for subject in first_group.roc_data:
        if roc_data := {name: group.roc_data[subject] for name, group in groups.items() if "score" in group.outputs}:
            _add_roc_plot(page, comparison, subject, roc_data)
    _add_subgroup_table(page, comparison, groups, "Device", lambda case: comparison.devices.get(case.file))
    _add_subgroup_table(page, comparison, groups, "Density", lambda case: case.density)
    for run_name, group in groups.items():
        _add_errors(page, comparison, run_name, group)


def _add_metric_tables(page: HtmlReport, comparison: Comparison, prefix: str, names: Iterable[str]) -> None:
    metric_rows, difference_rows = [], []
    for name in names:
        metrics = comparison.metrics[f"{prefix}.{name}"].values()
        count = next((metric.count for metric in metrics if metric), "-")
        values = (_format_cell(metric, ".3f") if metric else NOT_PROVIDED for metric in metrics)
        metric_rows.append((METRIC_TITLES[name], *values, count, name))
        for pair_name, difference in comparison.differences.get(f"{prefix}.{name}", {}).items():
            difference_rows.append((METRIC_TITLES[name], pair_name, _format_cell(difference, "+.3f")))
    value_columns = [run.name for run in comparison.runs] if len(comparison.runs) > 1 else ["Value"]
    page.add_table(("Metric", *value_columns, "n", "Name"), metric_rows)
    if difference_rows:
        page.add_heading("Paired differences", 3)
        page.add_paragraph(DIFFERENCE_TEXT)
        page.add_table(("Metric", "Runs", "Difference"), difference_rows)


def _add_froc_plot(page: HtmlReport, comparison: Comparison, target: str, groups: Mapping[str, ImageGroup]) -> None:
    curves = {run_name: group.froc_curves[target][1] for run_name, group in groups.items()}
    caption = f"FROC of {next(iter(curves.values())).lesion_count:,} {TARGET_NAMES[target]}"
    rates = np.geomspace(0.1, 100, 200) if target == "calcification" else np.geomspace(0.03, 8, 200)
    with page.add_plot(caption, "False positives per image", "Sensitivity") as axes:
        lines = [
            axes.step(rates, froc.compute_sensitivity(rates), where="post", **_get_line_style(comparison, run_name))[0]
            for run_name, froc in curves.items()
        ]
        if len(comparison.runs) > 1:
            axes.legend(lines, list(curves), loc="lower right")
        axes.set(xscale="log", xlim=rates[[0, -1]], ylim=(0, 1.02))
        axes.xaxis.set_major_formatter("{x:g}")


def _add_roc_plot(page: HtmlReport, comparison: Comparison, subject: str, roc_data: Mapping[str, RocData]) -> None:
    truth = next(iter(roc_data.values())).ground_truth
    caption = f"ROC: {ROC_TITLES[subject]} ({truth.sum():,} positive, {(~truth).sum():,} negative)"
    with page.add_plot(caption, "1 - specificity", "Sensitivity") as axes:
        lines, labels = [], []
        for run_name, data in roc_data.items():
            lines += axes.plot(*compute_roc(truth, data.scores), **_get_line_style(comparison, run_name))
            labels.append(_qualify_title(comparison, run_name, f"AUC {compute_auc(truth, data.scores):.3f}"))
        axes.plot([0, 1], [0, 1], ":", color="grey")
        axes.legend(lines, labels, loc="lower right")
        axes.set(xlim=(0, 1), ylim=(0, 1.02))


def _add_subgroup_table(
    page: HtmlReport,
    comparison: Comparison,
    groups: Mapping[str, ImageGroup],
    attribute_name: str,
    get_subgroup: Callable[[Case], str | None],
) -> None:
    columns = [name for name in KEY_METRICS if any(group.metrics.get(name) for group in groups.values())]
    rows = []
    for run_name, group in groups.items():
        images = defaultdict(list)
        for image in group.images:
            if subgroup := get_subgroup(image.case):
                images[subgroup].append(image)
        for subgroup, members in images.items():
            metrics = _get_key_metrics(ImageGroup(members, group.outputs))
            cells = (f"{metrics[name]:.2f}, n = {metrics[name].count}" if name in metrics else "-" for name in columns)
            rows.append((subgroup, *([run_name] if len(comparison.runs) > 1 else []), len(members), *cells))
    if rows and columns:
        page.add_heading(f"By {attribute_name.lower()}", 3)
        header = (attribute_name, *(["Run"] if len(comparison.runs) > 1 else []), "Images")
        rows.sort(key=lambda row: str(row[0]))
        page.add_table((*header, *(METRIC_TITLES[name] for name in columns)), rows)


def _add_errors(page: HtmlReport, comparison: Comparison, run_name: str, group: ImageGroup) -> None:
    patients, ground_truth, predicted = group.densities
    if patients and "density" in group.outputs:
        page.add_heading(_qualify_title(comparison, run_name, "Confusion matrix of density per breast"), 3)
        counts = compute_confusion_matrix(ground_truth, predicted, len(DENSITIES)).tolist()
        rows = ((density, *row) for density, row in zip(DENSITIES, counts, strict=True))
        page.add_table(("Label", *(f"Predicted {density}" for density in DENSITIES)), rows)
    for target in [target for target in group.froc_curves if target != "calcification" and target in group.outputs]:
        for title, find_errors in (
            (f"Missed and lowest-scoring {TARGET_NAMES[target]} (labels in blue)", gallery.find_false_negatives),
            (f"Highest-scoring false positive {TARGET_NAMES[target]} (marks in orange)", gallery.find_false_positives),
        ):
            if crops := list(gallery.render_crops(find_errors(group.images, target))):
                page.add_heading(_qualify_title(comparison, run_name, title), 3)
                page.add_gallery(crops)


def _format_cell(metric: Metric, spec: str) -> str:
    """Format `metric` so that a narrow column wraps before its interval, not inside it."""
    return format(metric, spec).replace(" to ", "\N{NO-BREAK SPACE}to\N{NO-BREAK SPACE}")


def _get_key_metrics(group: ImageGroup) -> dict[str, Metric]:
    return {name: metric for name in KEY_METRICS if (metric := group.metrics.get(name))}


def _get_line_style(comparison: Comparison, run_name: str) -> dict[str, Any]:
    """Return the same style for a run in every plot, whichever other runs provide that curve."""
    index = [run.name for run in comparison.runs].index(run_name)
    return {"color": COLOURS[index % len(COLOURS)], "linestyle": LINE_STYLES[index % len(LINE_STYLES)]}


def _qualify_title(comparison: Comparison, run_name: str, title: str) -> str:
    return f"{run_name}: {title}" if len(comparison.runs) > 1 else title
