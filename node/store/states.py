"""States and reasons. The values are stored in the database or shown by `mammocad status`, so they must not change."""

from enum import StrEnum, auto


class ExamState(StrEnum):
    """Derived from the tables by `node.exams.status`, and never stored."""

    RECEIVING = auto()
    QUEUED = auto()
    HELD = auto()
    DELIVERING = auto()
    DELIVERED = auto()
    FAILED = auto()
    IGNORED = auto()


class DeliveryState(StrEnum):
    """`node.store.outbox` describes the transitions."""

    HELD = auto()
    PENDING = auto()
    STORED = auto()  # storage commitment is awaited
    DELIVERED = auto()
    REFUSED = auto()
    CANCELLED = auto()
    OUTDATED = auto()
    WITHDRAWN = auto()


QUEUED_STATES = (DeliveryState.PENDING, DeliveryState.STORED)
UNDELIVERED_STATES = (*QUEUED_STATES, DeliveryState.REFUSED)


class DeliveryErrorCode(StrEnum):
    NOT_CONFIGURED = auto()


class IgnoreReason(StrEnum):
    """The reason that an exam gets no report."""

    PRIOR = auto()
    NO_MAMMOGRAM = auto()
    TEST_PATIENT = auto()
    WITHDRAWN = auto()


IGNORE_REASON_TEXTS: dict[str, str] = {
    IgnoreReason.PRIOR: "it is older than its sender's max_age_days, or was fetched as a prior",
    IgnoreReason.NO_MAMMOGRAM: "it has no mammogram",
    IgnoreReason.TEST_PATIENT: "it is the test patient of `mammocad check`",
    IgnoreReason.WITHDRAWN: "a rejection note withdrew its images",
}
