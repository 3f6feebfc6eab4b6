"""The double-reading policies, as one pure function: `compute_reading_state`."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum, auto
from itertools import combinations
from typing import Literal

# Plain aliases, not `type` statements: `get_args` and Typer must see the literals.
Policy = Literal["assist", "shadow", "second_reader", "triage", "safety_net"]
Opinion = Literal["normal", "recall", "clinical_recall", "technical_repeat"]
Role = Literal["reader", "consensus"]
Step = Literal["first_read", "second_read", "consensus", "routine", "recall", "repeat"]
# The node's vote on one exam. `absent`: it may not vote. `partly_suspicious`: it flagged an exam that it could not
# analyse in full, which can escalate the exam but never replaces a read.
Vote = Literal["pending", "routine", "suspicious", "partly_suspicious", "absent"]

VOTING_POLICIES: tuple[Policy, ...] = ("second_reader", "triage", "safety_net")
READING_STEPS: tuple[Step, ...] = ("first_read", "second_read")
FINAL_STEPS: tuple[Step, ...] = ("routine", "recall", "repeat")
# The (policy, vote) pairs that send an exam to consensus although its readers called it normal.
ESCALATING_VOTES = (("second_reader", "suspicious"), ("safety_net", "suspicious"), ("safety_net", "partly_suspicious"))
STEP_BY_OPINION: dict[Opinion, Step] = {
    "normal": "routine",
    "recall": "recall",
    "clinical_recall": "recall",
    "technical_repeat": "repeat",
}
OPINION_SEVERITY: dict[Opinion, int] = {"normal": 0, "technical_repeat": 1, "recall": 2, "clinical_recall": 3}
LATERALITIES = frozenset("LR")


class NoVoteReason(StrEnum):
    """Why the node replaces no human read on an exam, although the exam's policy is a voting one."""

    POLICY_CHANGED = auto()
    DEADLINE_MISSED = auto()
    NOT_ANALYSED = auto()
    NOT_SCREENING = auto()
    NOT_CALIBRATED = auto()
    BACK_TEST_FAILED = auto()
    UNIT_SUSPENDED = auto()
    PARTIALLY_ANALYSED = auto()


_NO_VOTE_TEMPLATES = {
    NoVoteReason.POLICY_CHANGED: "the site has changed its policy to {new_policy}",
    NoVoteReason.DEADLINE_MISSED: "there was no result by the deadline",
    NoVoteReason.NOT_ANALYSED: "the exam was not analysed",
    NoVoteReason.NOT_SCREENING: "it is not a screening exam",
    NoVoteReason.NOT_CALIBRATED: "the device has no calibration for the running models",
    NoVoteReason.BACK_TEST_FAILED: "the device's back-test did not pass for {exam_policy}",
    # Omits the drift signal, which could tell a reader that the node flagged the exam.
    NoVoteReason.UNIT_SUSPENDED: "the node is suspended on this unit",
    NoVoteReason.PARTIALLY_ANALYSED: "it is not fully analysed",
}


def describe_no_vote(reason: NoVoteReason | None, exam_policy: Policy, new_policy: Policy | None) -> str | None:
    """Return the text of `why_two_readers`. `new_policy` is the site's policy when `reason` was recorded."""
    return reason and _NO_VOTE_TEMPLATES[reason].format(exam_policy=exam_policy, new_policy=new_policy)


@dataclass(frozen=True)
class Read:
    reader: str
    opinion: Opinion
    role: Role = "reader"
    is_correction: bool = False
    agreed_with: str | None = ""  # the second person of a consensus. None: stored before one was required
    site: str = ""  # L, R, another HL7 sub-ID, or empty for the whole exam
    procedure: str = ""  # the HL7 order's procedure code, if it names no laterality

    @property
    def is_recall(self) -> bool:
        return STEP_BY_OPINION[self.opinion] == "recall"

    @property
    def severity(self) -> int:
        return OPINION_SEVERITY[self.opinion]

    @property
    def lateralities(self) -> frozenset[str]:
        return LATERALITIES & {self.site} or LATERALITIES

    def covers_read(self, other: Read) -> bool:
        """Return whether `other` has the same author, and concerns no part of the exam that this read omits."""
        has_same_author = self.role == other.role and (self.role == "consensus" or self.reader == other.reader)
        has_same_procedure = self.procedure == other.procedure or "" in (self.procedure, other.procedure)
        return has_same_author and has_same_procedure and self.site in ("", other.site)

    def is_copy_of(self, other: Read) -> bool:
        return self.opinion == other.opinion and self.site == other.site and self.covers_read(other)

    def conflicts_with(self, earlier: Read) -> bool:
        """Return whether this read would lower `earlier`, or undo it if it is a correction, without replacing it."""
        has_other_step = STEP_BY_OPINION[self.opinion] != STEP_BY_OPINION[earlier.opinion]
        is_contradiction = self.severity < earlier.severity or (earlier.is_correction and not self.is_correction)
        return has_other_step and is_contradiction and (self.covers_read(earlier) or earlier.covers_read(self))


@dataclass(frozen=True)
class LateImage:
    """An exam's step and number of reads when its images last changed after it had a result."""

    step: Step
    read_count: int


@dataclass(frozen=True)
class ReadingState:
    next_step: Step
    waits_for_node: bool  # the open step is the node's vote, so no reader is asked for it
    blind: bool  # the node's result is hidden
    released: bool  # results may be delivered to the archive
    opinions: Mapping[str, Opinion] = field(compare=False)  # of the readers who count, first reader first
    is_held_by_near_match: bool
    effective_indexes: frozenset[int] = field(compare=False)  # of the reads that count
    unilateral_indexes: frozenset[int] = field(compare=False)  # of each consensus that lacks a second person


def compute_reading_state(
    policy: Policy,
    vote: Vote,
    reads: Sequence[Read],
    late_image: LateImage | None = None,
    *,
    blinded_read_count: int | None = None,
    has_near_match: bool = False,
) -> ReadingState:
    """Apply `policy` to `reads`, which are in chronological order.

    `blinded_read_count` is the number of reads that preceded the exam's unblinding, or None before that.
    `has_near_match`: an unattached recall or technical repeat may belong to this exam.
    """
    outdated_count = late_image.read_count if late_image else 0
    was_unblinded = blinded_read_count is not None
    independent_count = len(reads) if blinded_read_count is None else blinded_read_count
    effective_reads, unilateral_indexes = _select_effective_reads(reads, outdated_count, independent_count)
    reader_reads = {index: read for index, read in effective_reads.items() if read.role == "reader"}
    consensus_reads = {index: read for index, read in effective_reads.items() if read.role == "consensus"}
    opinions = _get_most_severe_opinions(reads, reader_reads.values())

    step = _combine_independent_reads(policy, vote, list(opinions.values()))
    if was_unblinded and step in READING_STEPS:  # no read can be independent now, so a panel replaces the missing one
        step = "consensus"
        if not any(read.is_recall for read in consensus_reads.values()) and _has_one_author(effective_reads.values()):
            unilateral_indexes |= consensus_reads.keys()
            consensus_reads = {}
    if consensus_reads and are_independent_reads_complete(step):
        step = _apply_consensus(reader_reads, consensus_reads)
        last_index = max(consensus_reads)
        precedes_reads = last_index < min(independent_count, *reader_reads, len(reads))
        if step == "routine" and (policy, vote) in ESCALATING_VOTES and (last_index < outdated_count or precedes_reads):
            step = "consensus"  # the panel has not seen the node's flag
    elif step in FINAL_STEPS and "clinical_recall" not in opinions.values() and _has_conflict(reader_reads.values()):
        step = "consensus"
    # New images can escalate an exam, but only a human de-escalates one, such as by withdrawing its reads.
    has_only_outdated_reads = 0 < len(reads) == outdated_count
    if late_image and late_image.step in ("consensus", "recall") and has_only_outdated_reads and step != "recall":
        step = late_image.step if any(read.is_recall for read in reads) else "consensus"
    if is_held_by_near_match := has_near_match and step == "routine":
        step = "consensus"

    # A technical repeat is read afresh, and a lone clinical recall can be corrected: both may need independent reads.
    has_node_read = policy == "second_reader" and vote in ("routine", "suspicious")
    is_lone_recall = step == "recall" and len(opinions) + has_node_read < 2 and not consensus_reads
    is_unblinded = are_independent_reads_complete(step) and (was_unblinded or not (step == "repeat" or is_lone_recall))
    return ReadingState(
        next_step=step or "second_read",
        waits_for_node=step is None,
        blind=policy != "assist" and not is_unblinded,
        released=policy == "assist" or (policy != "shadow" and is_unblinded),
        opinions=opinions,
        is_held_by_near_match=is_held_by_near_match,
        effective_indexes=frozenset(effective_reads.keys() - unilateral_indexes),
        unilateral_indexes=frozenset(unilateral_indexes),
    )


def resolve_reader_opinions(reads: Sequence[Read]) -> dict[str, Opinion]:
    """Return each reader's most severe uncorrected opinion, first reader first."""
    effective_reads, _ = _select_effective_reads(reads, outdated_count=0, independent_count=len(reads))
    return _get_most_severe_opinions(reads, [read for read in effective_reads.values() if read.role == "reader"])


def _select_effective_reads(
    reads: Sequence[Read], outdated_count: int, independent_count: int
) -> tuple[dict[int, Read], set[int]]:
    """Return the reads that count, by index, and the indexes of the consensus reads that lack a second person."""
    # The late image is the requested technical repeat. Nobody has read it, so only recalls carry over.
    is_repeat = any(read.opinion == "technical_repeat" for read in reads[:outdated_count])
    effective_reads: dict[int, Read] = {}
    unilateral_indexes, independent_readers = set(), set()
    for index, read in enumerate(reads):
        if _is_unilateral_overruling(read, effective_reads.values()):
            unilateral_indexes.add(index)
            continue
        if read.is_correction:
            effective_reads = {
                key: earlier for key, earlier in effective_reads.items() if not read.covers_read(earlier)
            }
        if is_repeat and index < outdated_count and not read.is_recall:
            continue
        if read.role == "reader":
            if index < independent_count:
                independent_readers.add(read.reader)
            is_dependent_normal = read.opinion == "normal" and read.reader not in independent_readers
            if is_dependent_normal or any(map(read.is_copy_of, effective_reads.values())):
                continue
        effective_reads[index] = read
    return effective_reads, unilateral_indexes


def _is_unilateral_overruling(read: Read, effective_reads: Collection[Read]) -> bool:
    """Return whether `read` is a consensus against a recall, by one of the exam's readers alone."""
    return (
        read.role == "consensus"
        and not read.is_recall
        and read.agreed_with in ("", read.reader)
        and any(earlier.role == "reader" and earlier.reader == read.reader for earlier in effective_reads)
        and any(earlier.is_recall and earlier.lateralities & read.lateralities for earlier in effective_reads)
    )


def _has_one_author(reads: Collection[Read]) -> bool:
    partners = {read.agreed_with for read in reads if read.role == "consensus"} - {""}
    return len({read.reader for read in reads} | partners) < 2


def _has_conflict(reads: Collection[Read]) -> bool:
    return any(later.conflicts_with(earlier) for earlier, later in combinations(reads, 2))


def _get_most_severe_opinions(reads: Sequence[Read], effective_reads: Collection[Read]) -> dict[str, Opinion]:
    opinions = {read.reader: read.opinion for read in sorted(effective_reads, key=lambda read: read.severity)}
    return {read.reader: opinions[read.reader] for read in reads if read.role == "reader" and read.reader in opinions}


def _apply_consensus(reader_reads: Mapping[int, Read], consensus_reads: Mapping[int, Read]) -> Step:
    """Return the step after a consensus, which overrules only the earlier reads of the breasts that it covers."""
    step = STEP_BY_OPINION[max(consensus_reads.values(), key=lambda read: read.severity).opinion]
    is_reopened = _has_conflict(consensus_reads.values())
    for index, read in reader_reads.items():
        later_reads = (consensus for key, consensus in consensus_reads.items() if key > index)
        is_overruled = read.lateralities <= {side for consensus in later_reads for side in consensus.lateralities}
        if not is_overruled and STEP_BY_OPINION[read.opinion] not in ("routine", step):
            if read.opinion == "clinical_recall":
                return "recall"
            is_reopened = True
    return "consensus" if is_reopened else step


def are_independent_reads_complete(next_step: str | None) -> bool:
    """Return whether `next_step` needs no further read. None is a withdrawn or undecided exam."""
    return next_step is not None and next_step not in READING_STEPS


def _combine_independent_reads(policy: Policy, vote: Vote, opinions: Sequence[Opinion]) -> Step | None:
    """Return the step that `opinions` and `vote` lead to, or None while it depends on a pending vote."""
    if vote == "pending":
        possible_votes: tuple[Vote, ...] = ("routine", "suspicious", "absent")
        steps = {_combine_independent_reads(policy, possible_vote, opinions) for possible_vote in possible_votes}
        return steps.pop() if len(steps) == 1 else None
    if not opinions:
        return "first_read"
    if "clinical_recall" in opinions:
        return "recall"
    if "technical_repeat" in opinions:
        return "consensus" if "recall" in opinions else "repeat"
    if len(opinions) == 1:
        if policy == "second_reader" and vote in ("routine", "suspicious"):
            return _get_unanimous_step([*opinions, "recall" if vote == "suspicious" else "normal"])
        if policy == "triage" and vote == "routine":
            return _get_unanimous_step([*opinions, "normal"])
        return "second_read"
    step = _get_unanimous_step(opinions)
    return "consensus" if step == "routine" and (policy, vote) in ESCALATING_VOTES else step


def _get_unanimous_step(opinions: Sequence[Opinion]) -> Step:
    return STEP_BY_OPINION[opinions[0]] if len(set(opinions)) == 1 else "consensus"
