"""Images of the cancers that a back-test loses or gains: the exam's views, with each view's strongest finding."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray
from sqlalchemy import Connection, select

from algorithms.findings import THUMBNAIL_MM
from algorithms.geometry import Points, compute_bounding_box
from algorithms.mammogram import ImageGeometry
from algorithms.report import format_view_name
from node.assessment import AssessedExam
from node.backtest.scoring import ScoreCache
from node.batch.runner import Study, assess_studies
from node.config.loader import Config
from node.store import previews
from node.store.tables.exams import exams, revisions
from sr_templates.hanging import arrange_view_pairs
from sr_templates.result import RESULT_FILENAME, FindingResult, ResultDocument

PANE_SHAPE = (560, 360)  # rows, columns
MARK_COLOUR, TEXT_COLOUR = (40, 140, 255), (235, 235, 235)  # BGR
MARK_MARGIN_MM = 4.0


@dataclass(frozen=True, eq=False)
class CaseView:
    laterality: str
    projection: str
    thumbnail: NDArray[np.uint8]  # upright, at THUMBNAIL_MM
    findings: Sequence[tuple[float, Points]]  # malignancy, and outline in millimetres


def render_study_images(
    studies: Sequence[Study], executor: Executor, config: Config, cache: ScoreCache
) -> dict[str, bytes]:
    """Return a JPEG by study UID. A study without a cached one is analysed again."""
    missing = [study for study in studies if cache.get_image(study) is None]
    if missing:
        rendered = assess_studies(missing, executor, _render_assessed_exam, config.analyser_options)
        for study, jpeg in zip(missing, rendered, strict=True):
            if jpeg:
                cache.store_image(study, jpeg)
    return {study.uid: jpeg for study in studies if (jpeg := cache.get_image(study))}


def render_stored_images(db: Connection, config: Config, study_uids: Sequence[str]) -> Iterator[tuple[str, bytes]]:
    """Yield a study UID and a JPEG for each exam whose previews have not expired."""
    query = select(exams.c.id, exams.c.study_uid, revisions.c.folder).join_from(
        exams, revisions, revisions.c.id == exams.c.revision_id
    )
    query = query.where(exams.c.images_deleted_at.is_(None), revisions.c.folder.is_not(None))
    for study_uid in study_uids:
        for exam_id, _, directory in db.execute(query.where(exams.c.study_uid == study_uid)):
            with suppress(FileNotFoundError):  # retention may delete the files at any time
                if views := list(_load_stored_views(config, exam_id, directory)):
                    yield study_uid, render_case_image(views)


def _load_stored_views(config: Config, exam_id: int, directory: str) -> Iterator[CaseView]:
    result = ResultDocument.from_file(config.data_dir / directory / RESULT_FILENAME)
    findings_by_uid: defaultdict[str, list[FindingResult]] = defaultdict(list)
    for image in result.images:  # a volume can have a file for each slice
        findings_by_uid[image.volume_uid or image.sop_instance_uid] += image.findings
    for view_index, view in enumerate(previews.load_preview_index(config, exam_id)):
        jpeg = np.frombuffer(previews.get_preview_path(config, exam_id, view_index).read_bytes(), np.uint8)
        if jpeg.size and (thumbnail := cv2.imdecode(jpeg, cv2.IMREAD_GRAYSCALE)) is not None:
            frame = ImageGeometry(**view["frame"])
            findings = [
                (finding.malignancy, frame.from_stored(finding.outline or [finding.center]))
                for finding in findings_by_uid[view["uid"]]
            ]
            yield CaseView(view["laterality"], view["projection"], np.asarray(thumbnail, np.uint8), findings)


def _render_assessed_exam(_study: Study, assessed_exams: list[AssessedExam], _analyser: object) -> bytes | None:
    views = [
        CaseView(
            view.laterality,
            view.projection,
            view.thumbnail,
            [(finding.malignancy, finding.outline_mm) for finding in view.findings],
        )
        for exam in assessed_exams
        for view in exam.assessment.views
    ]
    return render_case_image(views) if views else None


def render_case_image(views: Sequence[CaseView]) -> bytes:
    """Hang the standard views back to back at one scale, the right breast on the left."""
    pairs = arrange_view_pairs([(view.laterality, view.projection) for view in views])
    scale = min(PANE_SHAPE[0] / view.thumbnail.shape[0] for view in views)
    scale = min(scale, *(PANE_SHAPE[1] / _get_tissue_width(view.thumbnail) for view in views))
    panes = [
        np.zeros((*PANE_SHAPE, 3), np.uint8) if index is None else _render_pane(views[index], scale)
        for pair in pairs
        if not pair.is_extra
        for index in (pair.right_index, pair.left_index)
    ]
    return previews.encode_jpeg(np.hstack(panes))


def _get_tissue_width(thumbnail: NDArray[np.uint8]) -> int:
    return int(np.flatnonzero(np.quantile(thumbnail, 0.95, axis=0) > thumbnail.max() / 16).max(initial=0)) + 1


def _render_pane(view: CaseView, scale: float) -> NDArray[np.uint8]:
    row_count, column_count = PANE_SHAPE
    resized = cv2.resize(view.thumbnail, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    grey = np.zeros(PANE_SHAPE, np.uint8)
    grey[: resized.shape[0], : resized.shape[1]] = resized[:row_count, :column_count]
    is_right, label = view.laterality == "R", format_view_name(view.laterality, view.projection)
    pane = cv2.cvtColor(cv2.flip(grey, 1) if is_right else grey, cv2.COLOR_GRAY2BGR)

    def draw_text(text: str, baseline: int, colour: tuple[int, int, int]) -> None:
        (width, _), _ = cv2.getTextSize(text, cv2.FONT_HERSHEY_SIMPLEX, 0.6, 1)
        origin = (10 if is_right else column_count - 10 - width, baseline)
        cv2.putText(pane, text, origin, cv2.FONT_HERSHEY_SIMPLEX, 0.6, colour, 1, cv2.LINE_AA)

    if view.findings:
        malignancy, outline_mm = max(view.findings, key=lambda finding: finding[0])
        center_mm, extent_mm = compute_bounding_box(outline_mm)
        x, y, radius = (round(mm * scale / THUMBNAIL_MM) for mm in (*center_mm, max(extent_mm) / 2 + MARK_MARGIN_MM))
        cv2.circle(pane, (column_count - 1 - x if is_right else x, y), radius, MARK_COLOUR, 1, cv2.LINE_AA)
        draw_text(f"{malignancy:.2f}", 48, MARK_COLOUR)
    draw_text(label, 24, TEXT_COLOUR)
    return np.asarray(pane, np.uint8)
