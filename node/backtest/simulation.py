"""Simulates each reading policy on double-read past exams, with the node's own policy function.

A consensus has the decision that the outcomes record as `recalled`. Where they record none, or no panel saw the exam,
it counts as a recall.
"""

from collections import Counter
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from algorithms.evaluation.intervals import Estimate, estimate_paired_difference
from node.backtest.outcomes import Outcome
from node.reading_policy import READING_STEPS, STEP_BY_OPINION, Opinion, Policy, Read, Step, Vote, compute_reading_state

DOUBLE_READING: Policy = "assist"
REFERRAL_STEPS: tuple[Step, ...] = ("consensus", "recall")


class CaseClass(NamedTuple):
    """All that the metrics depend on, so that they are computed once for each class and not for each exam."""

    outcome: Outcome
    is_analysed: bool
    is_flagged: bool
    is_found: bool  # a cancer that is flagged, and on its side where that is known

    @property
    def vote(self) -> Vote:
        if self.is_analysed:
            return "suspicious" if self.is_flagged else "routine"
        return "partly_suspicious" if self.is_flagged else "absent"


type ClassCounts = Counter[CaseClass]


class SimulatedExam(NamedTuple):
    step: Step  # after the independent reads
    read_count: int
    is_recalled: bool
    is_found: bool
    is_node_referral: bool  # only the node refers it, so no panel has decided it


class ScreeningRates(NamedTuple):
    recall_rate: float
    cancers_per_1000: float
    ppv: float | None


@dataclass
class RecallCounts:
    non_cancer_count: int = 0
    cancer_count: int = 0
    recalled_non_cancers: int = 0
    recalled_cancers: int = 0
    found_cancers: int = 0  # excludes a recall for the wrong breast

    def add_exams(self, count: int, *, cancer: bool, is_recalled: bool, is_found: bool) -> None:
        if cancer:
            self.cancer_count += count
            self.recalled_cancers += count * is_recalled
            self.found_cancers += count * is_found
        else:
            self.non_cancer_count += count
            self.recalled_non_cancers += count * is_recalled

    def compute_rates(self, prevalence: float) -> ScreeningRates | None:
        """Reweight to `prevalence`. Return None if a group with a positive weight has no exam."""
        if not self.non_cancer_count or (prevalence and not self.cancer_count):
            return None
        cancer_weight = prevalence / (self.cancer_count or 1)
        non_cancer_weight = (1 - prevalence) / self.non_cancer_count
        recall_rate = cancer_weight * self.recalled_cancers + non_cancer_weight * self.recalled_non_cancers
        detection_rate = cancer_weight * self.found_cancers
        return ScreeningRates(recall_rate, 1000 * detection_rate, detection_rate / recall_rate if recall_rate else None)


@dataclass(frozen=True)
class Simulation:
    exam_count: int
    reads_saved: int
    consensus_count: int
    cancers_gained: int
    cancers_lost: int
    recalls: RecallCounts
    recalls_without_node_referrals: RecallCounts  # if the panel recalls no exam that only the node refers

    @property
    def sensitivity_change(self) -> Estimate | None:
        found_by_both = self.recalls.found_cancers - self.cancers_gained
        missed_by_both = self.recalls.cancer_count - self.recalls.found_cancers - self.cancers_lost
        return (
            estimate_paired_difference(found_by_both, self.cancers_gained, self.cancers_lost, missed_by_both)
            if self.recalls.cancer_count
            else None
        )

    def is_non_inferior(self, margin: float) -> bool | None:
        """Return None if no cancer has both reads."""
        return None if self.sensitivity_change is None else self.sensitivity_change.low > -margin


def simulate_policy(policy: Policy, class_counts: ClassCounts) -> Simulation:
    """Simulate `policy` on the exams that have both reads."""
    exam_count = reads_saved = consensus_count = cancers_gained = cancers_lost = 0
    recalls, lower_bound = RecallCounts(), RecallCounts()
    for case_class, count in class_counts.items():
        if not case_class.outcome.reads:
            continue
        exam, baseline = simulate_exam(policy, case_class), simulate_exam(DOUBLE_READING, case_class)
        exam_count += count
        reads_saved += count * (baseline.read_count - exam.read_count)
        consensus_count += count * (exam.step == "consensus")
        cancers_gained += count * (exam.is_found > baseline.is_found)
        cancers_lost += count * (exam.is_found < baseline.is_found)
        for counts, result in ((recalls, exam), (lower_bound, baseline if exam.is_node_referral else exam)):
            counts.add_exams(
                count, cancer=case_class.outcome.cancer, is_recalled=result.is_recalled, is_found=result.is_found
            )
    return Simulation(exam_count, reads_saved, consensus_count, cancers_gained, cancers_lost, recalls, lower_bound)


@cache
def simulate_exam(policy: Policy, case_class: CaseClass) -> SimulatedExam:
    outcome = case_class.outcome
    assert outcome.reads
    step, read_count = _apply_policy(policy, case_class.vote, outcome.reads)
    baseline_step, _ = _apply_policy(DOUBLE_READING, case_class.vote, outcome.reads)
    is_referred, was_referred = step in REFERRAL_STEPS, baseline_step in REFERRAL_STEPS
    was_recalled = was_referred if outcome.recalled is None else outcome.recalled
    is_node_referral = is_referred and not was_referred and not was_recalled
    if is_node_referral or (step == "recall" and baseline_step != "recall"):
        is_recalled = True
    else:
        is_recalled = was_recalled and (is_referred or not was_referred)
    is_seen_by_human = (was_recalled and not was_referred) or any(
        STEP_BY_OPINION[opinion] == "recall" for opinion in outcome.reads[:read_count]
    )
    is_found = outcome.cancer and is_recalled and (is_seen_by_human or case_class.is_found)
    return SimulatedExam(step, read_count, is_recalled, is_found, is_node_referral)


def _apply_policy(policy: Policy, vote: Vote, opinions: tuple[Opinion, Opinion]) -> tuple[Step, int]:
    """Return the step after the independent reads, and the number of reads used."""
    reads = [Read("first", opinions[0]), Read("second", opinions[1])]
    step = compute_reading_state(policy, vote, reads[:1]).next_step
    return (compute_reading_state(policy, vote, reads).next_step, 2) if step in READING_STEPS else (step, 1)
