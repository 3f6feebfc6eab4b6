"""One device's back-test: its threshold, the resulting metrics, and the pass criteria."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import floor, inf, nextafter
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from algorithms.evaluation.intervals import Estimate, estimate_proportion
from node.backtest.case_table import CaseTable
from node.backtest.cohorts import Case
from node.backtest.simulation import (
    DOUBLE_READING,
    CaseClass,
    ClassCounts,
    RecallCounts,
    Simulation,
    simulate_exam,
    simulate_policy,
)
from node.config.reading import ReadingSettings
from node.images import Device
from node.reading.drift import Baseline
from node.reading_policy import STEP_BY_OPINION, VOTING_POLICIES, Policy

type CancerChange = Literal["lost", "gained"]

DEFAULT_PREVALENCE = 0.006  # of cancer in screening, which a back-test enriched with cancers does not show
MAX_SCREENING_PREVALENCE = 0.02  # a set with a larger share of cancers counts as enriched


def compute_threshold(flag_rate: float, scores: Sequence[float]) -> float:
    """Return a threshold that flags as many `scores` as possible without exceeding `flag_rate`, also with ties."""
    descending_scores = sorted(scores, reverse=True)
    max_flag_count = floor(flag_rate * len(descending_scores) + 1e-9)
    if max_flag_count == len(descending_scores):
        return 0.0
    highest_unflagged = descending_scores[max_flag_count]
    lowest_flagged = min(
        (score for score in descending_scores[:max_flag_count] if score > highest_unflagged), default=highest_unflagged
    )
    return max((highest_unflagged + lowest_flagged) / 2, nextafter(highest_unflagged, inf))


@dataclass(frozen=True)
class BackTestMetrics:
    exams: int
    cancers: int
    sensitivity: Estimate | None
    specificity: Estimate | None
    consensus_load: Estimate | None  # under second_reader
    load_is_simulated: bool  # otherwise it is the flag rate without cancer: the load with a reader who never errs


@dataclass(frozen=True)
class BackTest:
    device: Device
    cases: Sequence[Case]  # includes exams not fully analysed, which count only in the simulations
    flag_rate: float
    limits: ReadingSettings
    stated_prevalence: float | None = None

    @cached_property
    def table(self) -> CaseTable:
        return CaseTable(self.cases)

    def copy_with_flag_rate(self, flag_rate: float) -> BackTest:
        copy = replace(self, flag_rate=flag_rate)
        vars(copy)["table"] = self.table  # it does not depend on the flag rate
        return copy

    @property
    def observed_prevalence(self) -> float:
        return float(self.table.has_cancer.mean())

    @property
    def prevalence(self) -> float:
        """The share of exams with cancer to which the screening rates are weighted."""
        is_enriched = self.observed_prevalence > MAX_SCREENING_PREVALENCE
        return self.stated_prevalence or (DEFAULT_PREVALENCE if is_enriched else self.observed_prevalence)

    @cached_property
    def threshold(self) -> float:
        """Infinite if there is no analysed exam without cancer."""
        return compute_threshold(self.flag_rate, scores) if (scores := self.table.non_cancer_scores.tolist()) else inf

    @cached_property
    def class_counts(self) -> ClassCounts:
        return self.table.count_classes(self.threshold)

    @cached_property
    def simulations(self) -> dict[Policy, Simulation]:
        """Empty without past reads."""
        if not any(case_class.outcome.reads for case_class in self.class_counts):
            return {}
        return {policy: simulate_policy(policy, self.class_counts) for policy in (DOUBLE_READING, *VOTING_POLICIES)}

    def count_node_recalls(self, mask: NDArray[np.bool_] | None = None) -> RecallCounts:
        """Count the node's flags as recalls, on the fully analysed exams in `mask`."""
        recalls = RecallCounts()
        class_counts = self.table.count_classes(self.threshold, mask)
        for (outcome, is_analysed, is_flagged, is_found), count in class_counts.items():
            if is_analysed:
                recalls.add_exams(count, cancer=outcome.cancer, is_recalled=is_flagged, is_found=is_found)
        return recalls

    def count_human_recalls(self, read_index: int | None = None) -> RecallCounts:
        """Count the recalls of the read at `read_index` or, by default, those that the outcomes record."""
        recalls = RecallCounts()
        for (outcome, *_), count in self.class_counts.items():
            is_recalled = outcome.recalled
            if read_index is not None:
                is_recalled = STEP_BY_OPINION[outcome.reads[read_index]] == "recall" if outcome.reads else None
            if is_recalled is not None:
                recalls.add_exams(count, cancer=outcome.cancer, is_recalled=is_recalled, is_found=is_recalled)
        return recalls

    def compute_metrics(self, mask: NDArray[np.bool_]) -> BackTestMetrics:
        """Return the metrics of the fully analysed exams in `mask`."""

        def estimate_rate(count: int, total: int) -> Estimate | None:
            return estimate_proportion(count, total) if total else None

        flags = self.count_node_recalls(mask)
        consensus_load = estimate_rate(flags.recalled_non_cancers, flags.non_cancer_count)
        if self.simulations:
            class_counts = self.table.count_classes(self.threshold, mask & self.table.is_analysed)
            simulation = simulate_policy("second_reader", class_counts)
            consensus_load = estimate_rate(simulation.consensus_count, simulation.exam_count)
        return BackTestMetrics(
            flags.cancer_count + flags.non_cancer_count,
            flags.cancer_count,
            estimate_rate(flags.found_cancers, flags.cancer_count),
            estimate_rate(flags.non_cancer_count - flags.recalled_non_cancers, flags.non_cancer_count),
            consensus_load,
            bool(self.simulations),
        )

    @cached_property
    def metrics(self) -> BackTestMetrics:
        return self.compute_metrics(self.table.is_analysed)

    @property
    def tested_policy(self) -> Policy:
        """The policy that the verdict is about: the configured one, or second_reader under a non-voting one."""
        return self.limits.policy if self.limits.policy in VOTING_POLICIES else "second_reader"

    def get_cancer_change(self, case_class: CaseClass) -> CancerChange | None:
        """Compare `tested_policy` with double reading or, if no exam has reads, the node alone with the programme."""
        outcome = case_class.outcome
        if not outcome.cancer or not (outcome.reads if self.simulations else case_class.is_analysed):
            return None
        if self.simulations:
            is_found = simulate_exam(self.tested_policy, case_class).is_found
            was_found = simulate_exam(DOUBLE_READING, case_class).is_found
        else:
            is_found = case_class.is_found
            was_found = outcome.detection != "interval" if outcome.recalled is None else outcome.recalled
        return None if is_found == was_found else "gained" if is_found else "lost"

    @property
    def policies(self) -> list[Policy]:
        """The policies under which the node may vote if the device passes."""
        return [policy for policy in VOTING_POLICIES if self.is_non_inferior(policy) is not False]

    def is_non_inferior(self, policy: Policy) -> bool | None:
        if policy not in self.simulations:
            return None
        if policy == "safety_net":  # it removes no read, so it cannot lose a cancer at any sample size
            return True
        return self.simulations[policy].is_non_inferior(self.limits.non_inferiority_margin)

    @cached_property
    def failure_reasons(self) -> list[str]:
        """The limits that the device does not meet, in clinical words with the figures in parentheses."""
        limits, metrics, policy, reasons = self.limits, self.metrics, self.tested_policy, []
        if metrics.exams < limits.min_exams:
            reasons.append(
                f"too few exams to judge ({metrics.exams} fully analysed exams are fewer than min_exams "
                f"{limits.min_exams})"
            )
        if metrics.cancers < limits.min_cancers:
            reasons.append(
                f"too few cancers to judge ({metrics.cancers} cancers are fewer than min_cancers {limits.min_cancers})"
            )
        if metrics.specificity is None:
            reasons.append("there is no fully analysed exam without cancer to set a threshold by")
        elif metrics.sensitivity is None:
            if limits.min_sensitivity:
                reasons.append("there is no fully analysed exam with cancer to measure sensitivity on")
        elif metrics.sensitivity.low < limits.min_sensitivity:
            reasons.append(
                f"the node may miss too many cancers (its sensitivity may be as low as {metrics.sensitivity.low:.3f}, "
                f"under min_sensitivity {limits.min_sensitivity})"
            )
        if self.flag_rate > limits.max_flag_rate:
            reasons.append(
                f"it flags too many exams without cancer (the flag rate {self.flag_rate} is over max_flag_rate "
                f"{limits.max_flag_rate})"
            )
        if policy not in self.policies:
            reasons.append(
                f"the programme may find fewer cancers ({policy} is not shown to be non-inferior to double reading: "
                f"it changes sensitivity by {self.simulations[policy].sensitivity_change:+.3f}, and "
                f"non_inferiority_margin is {limits.non_inferiority_margin})"
            )
        return reasons

    @property
    def band_edges(self) -> list[float]:
        return [float(edge) for edge in np.quantile(self.table.non_cancer_scores, np.arange(1, 10) / 10)]

    @property
    def baseline(self) -> Baseline:
        scores = self.table.non_cancer_scores
        median = float(np.median(scores))
        # Continuity correction: the odds of a rate of 0 or 1 are undefined.
        flagged, above = (
            (int(hits.sum()) + 0.5) / (len(scores) + 1) for hits in (scores >= self.threshold, scores > median)
        )
        flags = self.count_node_recalls()
        flagged_cancers = flags.recalled_cancers / flags.cancer_count if flags.cancer_count else flagged
        flag_rate = (1 - self.prevalence) * flagged + self.prevalence * flagged_cancers
        return Baseline(self.threshold, flag_rate, median, above)
