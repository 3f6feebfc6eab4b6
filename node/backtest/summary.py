"""A back-test's verdict, caveats and exam counts in words, for the terminal and the HTML report."""

from collections import Counter
from collections.abc import Iterator, Sequence

from algorithms.evaluation.intervals import Estimate
from node.backtest.cohorts import NO_OUTCOME, Cohorts
from node.backtest.device import BackTest
from node.backtest.simulation import DOUBLE_READING
from node.reading_policy import Policy

MISSING_VALUE = "\N{EN DASH}"
NON_INFERIORITY_LABELS = {True: "non-inferior", False: "not shown to be non-inferior", None: "not tested"}
POLICY_NAMES: dict[Policy, str] = {
    DOUBLE_READING: "Double reading",
    "second_reader": "Node as second reader",
    "triage": "Node for triage",
    "safety_net": "Node as safety net",
}
POLICY_ROLES: dict[Policy, str] = {
    "second_reader": "as the second reader",
    "triage": "for triage",
    "safety_net": "as a safety net",
}


def format_summary(cohorts: Cohorts, back_tests: Sequence[BackTest]) -> Iterator[str]:
    for back_test in back_tests:
        metrics = back_test.metrics
        yield back_test.device.name
        yield from (f"  {line}" for line in (format_verdict(back_test), *describe_results(back_test)))
        other_count = len(back_test.cases) - metrics.exams
        yield f"  Fully analysed: {metrics.exams}, with cancer: {metrics.cancers}. Not fully analysed: {other_count}"
        if metrics.specificity:
            yield f"  Threshold {back_test.threshold:.4f}"
            sensitivity, specificity = map(format_estimate, (metrics.sensitivity, metrics.specificity))
            yield f"  Sensitivity {sensitivity}, specificity {specificity}"
            yield f"  Consensus load {format_estimate(metrics.consensus_load)}"
            for policy, simulation in back_test.simulations.items():
                if policy != DOUBLE_READING:
                    changes = f"reads saved {simulation.reads_saved}, cancers gained {simulation.cancers_gained}"
                    changes += f", lost {simulation.cancers_lost}"
                    yield f"  {policy}: {changes}; {NON_INFERIORITY_LABELS[back_test.is_non_inferior(policy)]}"
        yield from (f"  {caveat}" for caveat in list_caveats(back_test))
        yield ""
    yield from (f"{label}: {count}" for label, count in list_exam_counts(cohorts))
    yield from list_cohort_caveats(cohorts, back_tests)


def format_verdict(back_test: BackTest) -> str:
    role = POLICY_ROLES[back_test.tested_policy]
    if back_test.failure_reasons:
        clinical_reasons = "; ".join(reason.partition(" (")[0] for reason in back_test.failure_reasons)
        return f"Keep two human readers. Do not use the node {role}: {clinical_reasons}."
    return f"The node may be used {role} on this device. It meets the limits, for {', '.join(back_test.policies)}."


def describe_results(back_test: BackTest) -> Iterator[str]:
    """Yield the sentences that support the verdict."""
    flags, policy = back_test.count_node_recalls(), back_test.tested_policy
    if not flags.non_cancer_count:
        return
    sentence = (
        f"The node found {flags.found_cancers:,} of {flags.cancer_count:,} cancers, and flagged "
        f"{flags.recalled_non_cancers:,} of {flags.non_cancer_count:,} exams without cancer."
    )
    if wrong_side_count := flags.recalled_cancers - flags.found_cancers:
        sentence += f" For {wrong_side_count:,} of the missed cancers it flagged only the other breast."
    yield sentence
    if not back_test.simulations:
        return
    simulation, baseline = back_test.simulations[policy], back_test.simulations[DOUBLE_READING]
    yield (
        f"Used {POLICY_ROLES[policy]}, it would have lost {simulation.cancers_lost:,} of the "
        f"{baseline.recalls.found_cancers:,} cancers that double reading found, gained up to "
        f"{simulation.cancers_gained:,}, and saved {simulation.reads_saved / (2 * simulation.exam_count):.0%} of the "
        "reads."
    )
    rates, lowest_rates, baseline_rates = (
        recalls.compute_rates(back_test.prevalence)
        for recalls in (simulation.recalls, simulation.recalls_without_node_referrals, baseline.recalls)
    )
    if rates and lowest_rates and baseline_rates:
        recall_rate = f"{rates.recall_rate:.1%}"
        if lowest_rates != rates:
            recall_rate = f"{lowest_rates.recall_rate:.1%} to {recall_rate}, depending on the consensus panel"
        yield f"The recall rate, {baseline_rates.recall_rate:.1%} with double reading, would have been {recall_rate}."


def list_caveats(back_test: BackTest) -> Iterator[str]:
    """Yield each limit that is not met, and a warning for each condition that weakens the verdict."""
    yield from (f"Not met: {reason}." for reason in back_test.failure_reasons if " (" in reason)
    cancers = Counter[tuple[bool, bool]]()  # by (is interval, has laterality)
    for (outcome, is_analysed, *_), count in back_test.class_counts.items():
        if outcome.cancer and is_analysed:
            cancers[outcome.detection == "interval", bool(outcome.laterality)] += count
    if not back_test.limits.screening:
        yield "reading.screening is not set, so any diagnostic exams count too. They overstate sensitivity."
    if not cancers[True, True] + cancers[True, False]:
        yield "No cancer is marked as an interval cancer. Without them, sensitivity is overstated."
    if count := cancers[True, False] + cancers[False, False]:
        yield f"Cancers without a laterality: {count:,}. A flag on either breast counts as detecting them."
    if back_test.is_non_inferior("second_reader") is None:
        yield "Non-inferiority is not tested: no cancer has both a first and a second read."
    if count := sum(exam.influenced_reading for exam, _ in back_test.cases):
        yield (
            f"Exams read with the node's marks or vote: {count:,}. Their cancers were found partly through the node, "
            "which overstates its sensitivity."
        )


def list_cohort_caveats(cohorts: Cohorts, back_tests: Sequence[BackTest]) -> Iterator[str]:
    if cohorts.exclusion_counts[NO_OUTCOME] and back_tests and all(test.table.has_cancer.all() for test in back_tests):
        yield (
            "Every outcome is a cancer, but a threshold needs exams without cancer. Add rows with cancer 0, or import "
            "a registry's complete list with `mammocad outcomes import --complete-until DATE`."
        )


def list_exam_counts(cohorts: Cohorts) -> list[tuple[str, int]]:
    return [
        ("Exams found", cohorts.exam_count),
        *((f"Left out, {reason}", count) for reason, count in sorted(cohorts.exclusion_counts.items())),
        ("Exams used", cohorts.exam_count - len(cohorts.excluded)),
        ("Outcomes without an exam", cohorts.unmatched_outcome_count),
    ]


def format_estimate(estimate: Estimate | None) -> str:
    return f"{estimate:.1%}" if estimate else MISSING_VALUE
