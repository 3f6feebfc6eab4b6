"""Distinguishes a new read from a retried request, a resent message or a row that was imported before."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from node.reading_policy import Read, ReadingState

type Disposition = Literal["store", "skip", "store_as_conflict"]  # the last drops the read's `is_correction`


@dataclass(frozen=True)
class ReadLog:
    """The reads that precede a new one, oldest first."""

    reads: list[Read]
    notes: list[str]
    uncertain_indexes: set[int]  # unattached reads with other identifiers, which may never be attached
    outdated_count: int  # the number of reads before the last late image

    def classify_read(self, read: Read, note: str, state: ReadingState, *, has_current_version: bool) -> Disposition:
        copy_indexes = [
            index
            for index, earlier in enumerate(self.reads)
            if read.is_copy_of(earlier) and index not in state.unilateral_indexes
        ]
        if read.is_correction:
            return "store" if has_current_version else self._classify_correction(read, copy_indexes)
        can_overrule = read.role == "consensus" and not read.is_recall
        copy_indexes = [
            index
            for index in copy_indexes
            if (can_overrule or index not in self.uncertain_indexes) and not self._is_requested_again(index)
        ]
        has_new_note = note not in ("", *(self.notes[index] for index in copy_indexes))
        # A recall that follows its own correction may be a new opinion, so it is never dropped.
        was_corrected = read.opinion != "normal" and state.effective_indexes.isdisjoint(copy_indexes)
        return "store" if not copy_indexes or was_corrected or (has_new_note and not can_overrule) else "skip"

    def _classify_correction(self, read: Read, copy_indexes: Sequence[int]) -> Disposition:
        """A correction that is sent again must not lower what was recorded after its last copy."""
        copy_index = max((index for index in copy_indexes if self.reads[index].is_correction), default=None)
        if copy_index is None:
            return "store"
        later_reads = [
            later for later in self.reads[copy_index + 1 :] if read.covers_read(later) or later.covers_read(read)
        ]
        if any(later.severity > read.severity for later in later_reads):
            return "skip" if read.role == "consensus" or read.is_copy_of(later_reads[-1]) else "store_as_conflict"
        is_uncertain = copy_index in self.uncertain_indexes and read.is_recall
        return "store" if is_uncertain or any(later.severity < read.severity for later in later_reads) else "skip"

    def _is_requested_again(self, index: int) -> bool:
        """Return whether a late image has made the read at `index` due again, so that an equal one is new."""
        if index >= self.outdated_count:
            return False
        if self.reads[index].role == "consensus":
            return not any(read.is_recall for read in self.reads[index:])
        return any(read.opinion == "technical_repeat" for read in self.reads[: self.outdated_count])


def was_imported(read: Read, imported: Sequence[Read]) -> bool:
    """A repeated import undoes no correction or withdrawal, but restores an opinion that a later file has lowered."""
    earlier_reads = [earlier for earlier in imported if read.covers_read(earlier) and earlier.covers_read(read)]
    has_copy = any(
        read.is_copy_of(earlier) and earlier.is_correction >= read.is_correction for earlier in earlier_reads
    )
    return has_copy and read.severity <= earlier_reads[-1].severity
