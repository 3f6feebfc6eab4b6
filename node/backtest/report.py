"""Formats back-tests as an HTML report. It refers to an exam only by its number in the case list."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime

import numpy as np
from matplotlib.ticker import PercentFormatter

from algorithms.evaluation.curves import compute_auc, compute_roc
from algorithms.findings import Provenance
from node.backtest import summary
from node.backtest.case_list import NOT_FULLY_ANALYSED, ChangedCancer, describe_incomplete_analysis
from node.backtest.cohorts import Cohorts
from node.backtest.device import BackTest, CancerChange
from node.backtest.simulation import DOUBLE_READING, RecallCounts, Simulation
from node.backtest.summary import MISSING_VALUE, NON_INFERIORITY_LABELS, POLICY_NAMES, POLICY_ROLES, format_estimate
from node.html_report import COLOURS, HtmlReport
from node.reading_policy import Policy

AGE_GROUPS = ((70, "70 and over"), (60, "60 to 69"), (50, "50 to 59"), (0, "49 and under"))
DETECTION_GROUPS = {"screen": "Screen-detected cancers", "interval": "Interval cancers", None: ""}
SIDE_NAMES = {"L": "Left breast", "R": "Right breast", "B": "Both breasts", None: "Side unknown"}
FLAG_RATES = (0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.2)
MAX_IMAGES_PER_CHANGE = 20
MAX_INCOMPLETE_REASONS = 15
CANCER_CHANGES: tuple[CancerChange, ...] = ("lost", "gained")


def select_illustrated_cancers(cancers: Sequence[ChangedCancer], change: CancerChange) -> list[ChangedCancer]:
    """Return the last MAX_IMAGES_PER_CHANGE: among stored exams, the newest are the ones that still have previews."""
    return [cancer for cancer in cancers if cancer.change == change][-MAX_IMAGES_PER_CHANGE:]


def build_html_report(
    cohorts: Cohorts,
    back_tests: Sequence[BackTest],
    provenance: Provenance,
    changed_cancers: Sequence[Sequence[ChangedCancer]],
    images: Mapping[str, bytes],
) -> HtmlReport:
    """`changed_cancers` has an entry for each back-test, and `images` JPEGs by study UID."""
    report = HtmlReport(
        "Back-test",
        f"{datetime.now():%Y-%m-%d %H:%M} · models {provenance.name} {provenance.version}, "
        f"fingerprint {provenance.fingerprint}",
    )
    report.add_heading("Verdict")
    if not back_tests:
        report.add_verdict("Keep two human readers. No exam is left to test on.", passed=False)
    for back_test in back_tests:
        report.add_heading(back_test.device.name, 3)
        report.add_verdict(summary.format_verdict(back_test), passed=not back_test.failure_reasons)
        report.add_paragraph(" ".join(summary.describe_results(back_test)))
        for caveat in summary.list_caveats(back_test):
            report.add_paragraph(caveat)
    for caveat in summary.list_cohort_caveats(cohorts, back_tests):
        report.add_paragraph(caveat)
    for back_test, cancers in zip(back_tests, changed_cancers, strict=True):
        if back_test.metrics.specificity:
            report.add_heading(back_test.device.name)
            _add_metric_tiles(report, back_test)
            _add_screening_rates(report, back_test)
            _add_policy_table(report, back_test)
            _add_plots(report, back_test)
            _add_flag_rate_table(report, back_test)
            _add_subgroup_table(report, back_test)
            for change in CANCER_CHANGES:
                _add_cancer_images(report, back_test, change, cancers, images)
    _add_exam_counts(report, cohorts)
    report.add_heading("Method")
    report.add_paragraph(
        "Intervals are two-sided at 95%: Wilson's for a share, and Newcombe's for a paired difference. They take the "
        "exams to be independent. The threshold is set on these same exams without cancer, so the specificity is as "
        "asked for; the cancers play no part in setting it. A flag finds a cancer only if it is on the cancer's side, "
        "where the outcomes give it; a reader's recall has no side, and always counts. Density is the node's own "
        "rating of the denser breast. The CSV file beside this report lists every exam by its case number."
    )
    return report


def _add_metric_tiles(report: HtmlReport, back_test: BackTest) -> None:
    metrics = back_test.metrics
    estimates = {
        "Sensitivity": metrics.sensitivity,
        "Specificity": metrics.specificity,
        "Consensus load": metrics.consensus_load,
    }
    report.add_metric_tiles(
        [
            ("Fully analysed", f"{metrics.exams:,}", f"{metrics.cancers:,} with cancer"),
            ("Threshold", f"{back_test.threshold:.3f}", f"for a flag rate of {back_test.flag_rate:.1%}"),
            *(
                (name, f"{estimate.value:.1%}", f"{estimate.low:.1%} to {estimate.high:.1%}")
                if estimate
                else (name, MISSING_VALUE, "")
                for name, estimate in estimates.items()
            ),
        ]
    )
    report.add_paragraph(
        "Consensus load is the share of exams on which the node and the first reader disagree, at the share of cancers "
        "in this set."
        if metrics.load_is_simulated
        else "Without past reads, consensus load is the share of exams without cancer that the node flags. A reader's "
        "own recalls add to it."
    )


def _format_rates(recalls: RecallCounts, prevalence: float) -> list[str]:
    if (rates := recalls.compute_rates(prevalence)) is None:
        return [MISSING_VALUE] * 3
    ppv = MISSING_VALUE if rates.ppv is None else f"{rates.ppv:.1%}"
    return [f"{rates.recall_rate:.1%}", f"{rates.cancers_per_1000:.1f}", ppv]


def _add_screening_rates(report: HtmlReport, back_test: BackTest) -> None:
    def list_rows() -> Iterator[tuple[str, RecallCounts]]:
        for policy, simulation in back_test.simulations.items():
            yield POLICY_NAMES[policy], simulation.recalls
            if simulation.recalls_without_node_referrals != simulation.recalls:
                label = f"{POLICY_NAMES[policy]}, if the panel dismisses all that only the node refers"
                yield label, simulation.recalls_without_node_referrals
        if not back_test.simulations and (recorded := back_test.count_human_recalls()) != RecallCounts():
            yield "The programme's recorded recalls", recorded
        yield "Node alone, every flag a recall", back_test.count_node_recalls()

    prevalence, observed = back_test.prevalence, back_test.observed_prevalence
    report.add_heading("Recall rate, cancer detection and PPV", 3)
    report.add_table(
        ("Reading", "Recall rate", "Cancers found per 1,000", "PPV of recall"),
        ([label, *_format_rates(recalls, prevalence)] for label, recalls in list_rows()),
    )
    text = f"This set has {1000 * observed:.1f} cancers per 1,000 exams."
    if prevalence != observed:
        text += f" The rates are reweighted to a prevalence of {1000 * prevalence:.1f} per 1,000 (--prevalence)."
    if back_test.simulations:
        text += (
            " A consensus has the decision that the panel recorded. It counts as a recall where none is recorded, and "
            "where only the node refers the exam: each policy's first row is therefore an upper limit."
        )
    report.add_paragraph(text)


def _add_policy_table(report: HtmlReport, back_test: BackTest) -> None:
    def format_row(policy: Policy, simulation: Simulation) -> list[object]:
        common_cells = [
            POLICY_NAMES[policy],
            f"{simulation.consensus_count:,} ({simulation.consensus_count / simulation.exam_count:.1%})",
            f"{simulation.recalls.found_cancers:,} of {simulation.recalls.cancer_count:,}",
        ]
        if policy == DOUBLE_READING:
            return [*common_cells, *[MISSING_VALUE] * 5]
        return [
            *common_cells,
            simulation.cancers_gained,
            simulation.cancers_lost,
            f"{simulation.sensitivity_change:+.1%}" if simulation.sensitivity_change else MISSING_VALUE,
            f"{simulation.reads_saved:,} ({simulation.reads_saved / (2 * simulation.exam_count):.0%})",
            NON_INFERIORITY_LABELS[back_test.is_non_inferior(policy)],
        ]

    if not back_test.simulations:
        return
    report.add_heading("Policies against double reading", 3)
    report.add_table(
        ("Policy", "Consensus", "Cancers found", "Gained", "Lost", "Change in sensitivity", "Reads saved", "Verdict"),
        (format_row(*entry) for entry in back_test.simulations.items()),
    )
    report.add_paragraph(
        f"On the {back_test.simulations[DOUBLE_READING].exam_count:,} exams with both reads, not reweighted. A policy "
        f"is non-inferior where the whole interval lies above -{back_test.limits.non_inferiority_margin:.1%}; the "
        "safety net removes no read, and so always is. A gained cancer is gained only if the panel recalls it."
    )


def _add_plots(report: HtmlReport, back_test: BackTest) -> None:
    non_cancer_scores, cancer_scores = back_test.table.non_cancer_scores, back_test.table.cancer_scores
    sensitivity, specificity = back_test.metrics.sensitivity, back_test.metrics.specificity
    if sensitivity and specificity:
        scores = np.concatenate([non_cancer_scores, cancer_scores])
        ground_truth = np.arange(len(scores)) >= len(non_cancer_scores)
        caption = f"The node's ROC curve, with an area of {compute_auc(ground_truth, scores):.2f}."
        with report.add_plot(caption, "Flag or recall rate without cancer", "Sensitivity") as axes:
            axes.plot(*compute_roc(ground_truth, scores))
            error_bounds = [[sensitivity.value - sensitivity.low], [sensitivity.high - sensitivity.value]]
            axes.errorbar(1 - specificity.value, sensitivity.value, error_bounds, fmt="o", capsize=3, label="Node")
            for (label, point), marker in zip(list_reader_points(back_test).items(), "^vs", strict=False):
                axes.plot(*point, marker, label=label, clip_on=False)
            axes.axhline(back_test.limits.min_sensitivity, color=COLOURS[-1], ls=":", label="Minimum sensitivity")
            axes.set(xlim=(-0.01, 1), ylim=(0, 1.02))
            axes.xaxis.set_major_formatter(PercentFormatter(1))
            axes.yaxis.set_major_formatter(PercentFormatter(1))
            axes.legend(loc="lower right")
    with report.add_plot("The distribution of scores.", "Score", "Share of exams") as axes:
        for label, group in (("Without cancer", non_cancer_scores), ("With cancer", cancer_scores)):
            if len(group):
                weights = np.full(len(group), 1 / len(group))
                axes.hist(group, bins=25, range=(0, 1), weights=weights, alpha=0.65, label=label)
        axes.axvline(back_test.threshold, color=COLOURS[-1], ls="--", label="Threshold")
        axes.yaxis.set_major_formatter(PercentFormatter(1))


def list_reader_points(back_test: BackTest) -> dict[str, tuple[float, float]]:
    """Return the false and true positive rates of the human reads that the outcomes record."""
    recalls_by_label = {
        "First reader": back_test.count_human_recalls(0),
        "Second reader": back_test.count_human_recalls(1),
    }
    if back_test.simulations:
        recalls_by_label["Double reading"] = back_test.simulations[DOUBLE_READING].recalls
    else:
        recalls_by_label["Recorded recalls"] = back_test.count_human_recalls()
    return {
        label: (recalls.recalled_non_cancers / recalls.non_cancer_count, recalls.found_cancers / recalls.cancer_count)
        for label, recalls in recalls_by_label.items()
        if recalls.non_cancer_count and recalls.cancer_count
    }


def _add_flag_rate_table(report: HtmlReport, back_test: BackTest) -> None:
    def format_row(flag_rate: float) -> list[object]:
        other = back_test.copy_with_flag_rate(flag_rate)
        simulation = other.simulations.get(policy)
        return [
            f"{flag_rate:.1%}" + (" (chosen)" if flag_rate == back_test.flag_rate else ""),
            f"{other.threshold:.3f}",
            format_estimate(other.metrics.sensitivity),
            *_format_rates(simulation.recalls if simulation else other.count_node_recalls(), back_test.prevalence),
            *((simulation.cancers_gained, simulation.cancers_lost) if simulation else ()),
            "no" if other.failure_reasons else "yes",
        ]

    policy, change_columns = back_test.tested_policy, ("Gained", "Lost") if back_test.simulations else ()
    columns = ("Flag rate", "Threshold", "Node's sensitivity", "Recall rate", "Per 1,000", "PPV", *change_columns)
    report.add_heading("Other flag rates", 3)
    report.add_table((*columns, "Passes"), map(format_row, sorted({*FLAG_RATES, back_test.flag_rate})))
    report.add_paragraph(
        f"Recall rate, cancers per 1,000 and PPV are those of the node "
        f"{f'{POLICY_ROLES[policy]}, at their upper limit' if back_test.simulations else 'alone'}. A flag rate that is "
        "chosen because it passes in this table is likely to perform worse in service than it does here."
    )


def _get_age_group(age: int | None) -> str:
    return next((f"Age {name}" for min_age, name in AGE_GROUPS if age is not None and age >= min_age), "Age unknown")


def _add_subgroup_table(report: HtmlReport, back_test: BackTest) -> None:
    age_groups = {age: _get_age_group(age) for age in {exam.age for exam, _ in back_test.cases}}
    groupings = (
        [age_groups[exam.age] for exam, _ in back_test.cases],
        [f"Density {exam.density or 'unknown'}" for exam, _ in back_test.cases],
        [DETECTION_GROUPS[outcome.detection] for _, outcome in back_test.cases],
    )
    rows = []
    for groups in groupings:
        group_array = np.array(groups, object)
        for group in sorted(filter(None, set(groups))):
            if (metrics := back_test.compute_metrics(group_array == group)).exams:
                estimates = (metrics.sensitivity, metrics.specificity, metrics.consensus_load)
                rows.append([group, f"{metrics.exams:,}", f"{metrics.cancers:,}", *map(format_estimate, estimates)])
    report.add_heading("By age, density and detection", 3)
    report.add_table(("Group", "Exams", "Cancers", "Sensitivity", "Specificity", "Consensus load"), rows)


def _add_cancer_images(
    report: HtmlReport,
    back_test: BackTest,
    change: CancerChange,
    cancers: Sequence[ChangedCancer],
    images: Mapping[str, bytes],
) -> None:
    if not (count := sum(cancer.change == change for cancer in cancers)):
        return
    if back_test.simulations:
        title = f"Cancers {change} with the node {POLICY_ROLES[back_test.tested_policy]}"
    else:
        title = "Cancers that the node missed" if change == "lost" else "Cancers that only the node found"
        title += ", unless the programme missed them too" if change == "lost" else ""
    illustrated = [cancer for cancer in select_illustrated_cancers(cancers, change) if cancer.exam.study_uid in images]
    report.add_heading(f"{title}: {count:,}", 3)
    report.add_paragraph(
        f"Shown here: {len(illustrated)}. The case list has all of them, with change = {change}. "
        + (
            "A circle marks each view's strongest finding, with its score, also below the threshold. These images "
            "are not for diagnosis."
            if illustrated
            else "Their images are no longer available."
        )
    )
    report.add_gallery(((images[cancer.exam.study_uid], _format_caption(cancer)) for cancer in illustrated), wide=True)


def _format_caption(cancer: ChangedCancer) -> str:
    exam, outcome = cancer.exam, cancer.outcome
    right, left = (MISSING_VALUE if score is None else f"{score:.3f}" for score in (exam.right_score, exam.left_score))
    caption = f"Case {cancer.case_number}. {SIDE_NAMES[outcome.laterality]}"
    caption += {"screen": ", screen-detected", "interval": ", interval cancer", None: ""}[outcome.detection]
    caption += f". Node's scores: right {right}, left {left}."
    return caption + (f" Readers: {', '.join(outcome.reads).replace('_', ' ')}." if outcome.reads else "")


def _add_exam_counts(report: HtmlReport, cohorts: Cohorts) -> None:
    used = [case for cases in cohorts.by_device.values() for case in cases]
    cancer_counts = Counter(
        f"Left out, {reason}" for _, outcome, reason in cohorts.excluded if outcome and outcome.cancer
    )
    used_cancer_count = sum(outcome.cancer for _, outcome in used)
    cancer_counts["Exams found"] = cancer_counts.total() + used_cancer_count
    cancer_counts.update({"Exams used": used_cancer_count, "Outcomes without an exam": cohorts.unmatched_cancer_count})
    report.add_heading("Exams")
    rows = ((label, f"{count:,}", f"{cancer_counts[label]:,}") for label, count in summary.list_exam_counts(cohorts))
    report.add_table(("", "Count", "Known cancers"), rows)

    incomplete = [(describe_incomplete_analysis(exam), outcome) for exam, outcome in used if exam.status != "analysed"]
    if not incomplete:
        return
    frequent_reasons = dict(Counter(reason for reason, _ in incomplete).most_common(MAX_INCOMPLETE_REASONS))
    cancer_flags: dict[str, list[bool]] = {reason: [] for reason in frequent_reasons}
    for reason, outcome in incomplete:
        group = reason if reason in frequent_reasons else "other reasons, which the case list gives"
        cancer_flags.setdefault(group, []).append(outcome.cancer)
    report.add_paragraph(
        f"Of the exams used, {len(incomplete):,} are {NOT_FULLY_ANALYSED}. They keep two human reads, and count in the "
        "simulation of policies but not in the node's threshold, sensitivity or specificity."
    )
    report.add_table(
        (NOT_FULLY_ANALYSED.capitalize(), "Count", "Known cancers"),
        ((reason, f"{len(flags):,}", f"{sum(flags):,}") for reason, flags in cancer_flags.items()),
    )
