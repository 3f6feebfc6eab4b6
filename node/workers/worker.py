"""A worker process: loads the models once, then analyses one exam at a time and stores its revisions."""

import errno
import gc
import logging
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path

from sqlalchemy.exc import OperationalError

from algorithms.analyser import Analyser
from algorithms.errors import ModelError
from algorithms.loading import create_analyser
from node.assessment import AssessedExam, compute_digest
from node.comparison import assess_with_prior
from node.config.loader import Config
from node.exams.copies import ImageDecodeCallback, select_usable_copies
from node.exams.late_priors import has_unreported_change
from node.exams.priors import is_prior_pending, list_candidate_images
from node.exams.queue import AnalysisTask, postpone_analysis
from node.exams.revisions import store_revisions
from node.exams.snapshot import ExamSnapshot, PendingRevision, get_operating_point, load_exam_snapshot
from node.exams.transfers import TRANSFER_POLL_SECONDS, has_image_in_transfer
from node.images.limits import MAX_IMAGES_PER_EXAM
from node.runtime import clock, logging_setup
from node.runtime.retry import MAX_ATTEMPTS, get_exclusion_reasons
from node.store.database import Database
from node.store.records import ImageRecord
from node.workers.messages import Decoding, Done, Failed, Postponed, Ready
from sr_templates.rendering import render_report

log = logging.getLogger(__name__)

STORAGE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EIO)
DELETED_CAVEAT = "some images of this exam were deleted before they could be analysed"
MOVED_CAVEAT = "an image of this exam was later received in another study, so it may not belong here"
CONFLICTING_COPY_CAVEAT = "an unusable later copy of an image names another patient, side or view"
IMAGE_LIMIT_CAVEAT = f"the exam reached the limit of {MAX_IMAGES_PER_EXAM} images, and any more were refused"
ADDENDUM_CAVEAT = "these images arrived after the exam's others were deleted; this report adds to the earlier one"


def run_worker(pipe: Connection, config: Config) -> None:
    try:
        analyser = create_analyser(config.analyser_options)
        analyser.load_models()
    except ModelError as error:
        pipe.send(Failed(f"models: {error}"))
        return
    database = Database(config.data_dir)
    gc.freeze()
    os.nice(config.workers.nice)
    pipe.send(Ready(analyser.provenance.fingerprint))
    while True:
        task: AnalysisTask = pipe.recv()
        logging_setup.context["exam"] = task.exam_id
        try:
            analyse_exam(task, config, database, analyser, lambda image_id: pipe.send(Decoding(image_id)))
        except Exception as error:  # the supervisor decides whether to retry
            log.exception("analysis failed")
            reason = logging_setup.describe_exception(error)
            pipe.send(Postponed(reason) if _is_storage_error(error) else Failed(f"internal error ({reason})"))
        else:
            pipe.send(Done())


def _is_storage_error(error: Exception) -> bool:
    return isinstance(error, OperationalError) or (isinstance(error, OSError) and error.errno in STORAGE_ERRNOS)


def analyse_exam(
    task: AnalysisTask, config: Config, database: Database, analyser: Analyser, on_decode: ImageDecodeCallback
) -> None:
    """Update the exam's revisions to match its images. `on_decode` gets an image's ID, then None after decoding."""
    snapshot = load_exam_snapshot(database, task.exam_id)
    if snapshot.exam.changes != task.exam_version or snapshot.exam.due_at is None:
        return
    if has_image_in_transfer(database, config, snapshot.exam) or is_prior_pending(config, snapshot.exam):
        postpone_analysis(database, task, TRANSFER_POLL_SECONDS)
        return
    log.info("analysis started", extra={"images": len(snapshot.images)})
    stage_seconds = {"queue": round(max(clock.get_time() - snapshot.exam.due_at, 0), 3)}
    if any(image.replaced_files for image in snapshot.images):
        select_usable_copies(database, config, snapshot, analyser, on_decode)
        snapshot = load_exam_snapshot(database, task.exam_id)
        if snapshot.exam.changes != task.exam_version:
            return
    # After a failure the prior is omitted, since it may have been the cause.
    candidates = [] if snapshot.exam.failed_tries else list_candidate_images(database, config, snapshot.exam)
    with _measure_duration(stage_seconds, "assess"):
        assessed_exams = _assess_snapshot(snapshot, candidates, analyser, on_decode)
    pending_revisions = []
    for exam in assessed_exams:
        fingerprint = analyser.provenance.fingerprint
        operating_point = get_operating_point(database, config, exam.device, fingerprint, analyser.operating_point)
        report = config.report.build_report(exam.build_report, operating_point)
        pending = PendingRevision(exam, report, snapshot.compute_basis(exam), stage_seconds)
        is_outdated = snapshot.needs_new_revision(pending)
        pending.is_prior_update = not is_outdated and has_unreported_change(database, snapshot, pending)
        if is_outdated or pending.is_prior_update:
            # If only some images were corrected, the report takes the corrected values.
            is_partly_corrected = any(len(values) > 1 for values in pending.identifiers.values())
            with _measure_duration(stage_seconds, "render"):
                pending.rendering = render_report(
                    pending.report,
                    exam.sources,
                    {"cad_sr", *(name for destination in config.destinations for name in destination.objects)},
                    content_digests=[pending.basis, compute_digest(pending.identifiers)],
                    predecessors=snapshot.list_predecessors(exam.patient_id),
                    identity_headers=snapshot.list_headers_newest_first(exam) if is_partly_corrected else (),
                    prior_headers=exam.prior_sources,
                )
        pending_revisions.append(pending)
    store_revisions(database, config, snapshot, pending_revisions)


def _assess_snapshot(
    snapshot: ExamSnapshot,
    candidates: Sequence[Mapping[Path, ImageRecord]],
    analyser: Analyser,
    on_decode: ImageDecodeCallback,
) -> list[AssessedExam]:
    images_by_path = snapshot.images_by_path
    crashing_paths = [path for path, image in images_by_path.items() if image.crashes >= MAX_ATTEMPTS]
    has_failed = snapshot.exam.failed_tries >= MAX_ATTEMPTS
    failure_reason = f"the analysis failed {MAX_ATTEMPTS} times: {snapshot.exam.problem}" if has_failed else None
    reasons = get_exclusion_reasons(images_by_path, crashing_paths, failure_reason, attempt_count=MAX_ATTEMPTS)

    image_ids = {path: image.id for study in (images_by_path, *candidates) for path, image in study.items()}

    def report_decoding(path: Path | None) -> None:
        on_decode(image_ids[path] if path else None)

    conditions = {
        MOVED_CAVEAT: snapshot.has_moved_images,
        CONFLICTING_COPY_CAVEAT: snapshot.has_conflicting_copies,
        IMAGE_LIMIT_CAVEAT: len(snapshot.images) >= MAX_IMAGES_PER_EXAM,
        ADDENDUM_CAVEAT if snapshot.is_addendum_only else DELETED_CAVEAT: snapshot.has_deleted_images,
    }
    caveats = [caveat for caveat, applies in conditions.items() if applies]
    assessed_exams = assess_with_prior(
        images_by_path, analyser, candidates, on_decode=report_decoding, exclusion_reasons=reasons
    )
    if snapshot.images and not assessed_exams and not snapshot.is_addendum_only:
        raise FileNotFoundError(errno.ENOENT, "its image files are missing from the spool")
    return [replace(exam, caveats=(*exam.caveats, *caveats)) for exam in assessed_exams]


@contextmanager
def _measure_duration(stage_seconds: dict[str, float], stage: str) -> Iterator[None]:
    started_at = time.perf_counter()
    yield
    stage_seconds[stage] = round(time.perf_counter() - started_at, 3)
