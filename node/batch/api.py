"""`node.analyse`: the results of `mammocad analyse` as typed objects."""

import html
import logging
import os
from base64 import b64encode
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from pydicom import Dataset

from algorithms.analyser import Analyser
from algorithms.analyser_options import CPU_PROVIDER, AnalyserOptions
from algorithms.report import Report
from node.assessment import AssessedExam
from node.batch.dataset_files import open_dataset_files
from node.batch.prior_index import attach_priors
from node.batch.runner import Study, assess_studies, find_studies, open_executor
from sr_templates.overview import draw_overview, encode_png
from sr_templates.result import build_result

log = logging.getLogger(__name__)
type PathLike = str | os.PathLike[str]
type Source = PathLike | Dataset

MAX_DISPLAYED_EXAMS = 5


@dataclass(frozen=True, eq=False)
class ExamResult(Report):
    """A report with the identifiers and files of its exam. A notebook displays it as the overview image."""

    study_uid: str
    accession: str
    paths: Mapping[str, Path]  # of each image that came from a file, by UID

    def as_json(self) -> dict[str, Any]:
        """Return the content of `result.json`, in which positions are stored pixels rather than millimetres."""
        return build_result(self, self.study_uid).model_dump()

    def as_png(self) -> bytes:
        """Return the content of `overview.png`."""
        return encode_png(draw_overview(self))

    _repr_png_ = as_png

    def __repr__(self) -> str:
        return f"<ExamResult {self.study_uid}: {self.status}, {self.decision}, score {self.score}>"


class ExamResults(list[ExamResult]):
    """A list that a notebook displays as the overview images of its first exams."""

    def _repr_html_(self) -> str:
        figures = [
            f"<figure><figcaption>{html.escape(exam.accession or exam.study_uid)}</figcaption>"
            f'<img alt="{exam.decision}" src="data:image/png;base64,{b64encode(exam.as_png()).decode()}"></figure>'
            for exam in self[:MAX_DISPLAYED_EXAMS]
        ]
        return f"{''.join(figures)}<p>Exams shown: {len(figures)} of {len(self)}</p>"


def analyse(
    paths: Source | Iterable[Source],
    *,
    priors: PathLike | None = None,
    methods: str | Iterable[str] = (),
    models: PathLike | None = None,
    plugin: PathLike | None = None,
    execution_provider: str = CPU_PROVIDER,
    workers: int | None = None,
    scheduler: str | None = None,
) -> ExamResults:
    """Analyse the mammograms in `paths`: files, directories or pydicom data sets. No result is written.

    The options are those of `mammocad analyse`. With `workers=0` the analysis runs in this process: the models stay
    loaded between calls, but a decoder crash terminates the program.
    """
    options = create_analyser_options(methods, models, plugin, execution_provider)
    roots: list[Path] = []

    def iterate_datasets() -> Iterator[Dataset]:
        """Yield the data sets one at a time, so that a generator's are not all in memory, and collect the paths."""
        for source in [paths] if isinstance(paths, str | os.PathLike | Dataset) else paths:
            if not isinstance(source, Dataset):
                roots.append(Path(source))
            elif scheduler:
                raise ValueError("the workers of a scheduler cannot read data sets in this process: pass paths")
            else:
                yield source

    with (
        open_dataset_files(iterate_datasets()) as dataset_directory,
        open_executor(workers, scheduler) as executor,
        find_studies([*roots, dataset_directory], executor) as study_index,
        find_studies([Path(priors)] if priors else [], executor) as prior_index,
    ):
        for path, reason in chain(study_index.list_unreadable_files(), prior_index.list_unreadable_files()):
            log.warning("%s was not read: %s", path, reason)
        studies: Iterable[Study] = study_index
        if priors:
            studies = attach_priors(study_index, prior_index, [*roots, dataset_directory], Path(priors))
        build_results = partial(_build_results, dataset_directory)
        return ExamResults(chain.from_iterable(assess_studies(studies, executor, build_results, options)))


def create_analyser_options(
    methods: str | Iterable[str], models: PathLike | None, plugin: PathLike | None, execution_provider: str
) -> AnalyserOptions:
    return AnalyserOptions(
        (methods,) if isinstance(methods, str) else tuple(methods),
        Path(models) if models else None,
        Path(plugin) if plugin else None,
        execution_provider,
    )


def _build_results(
    dataset_directory: Path, study: Study, exams: list[AssessedExam], analyser: Analyser
) -> list[ExamResult]:
    return [
        ExamResult(
            **vars(exam.build_report(analyser.operating_point)),
            study_uid=study.uid,
            accession=exam.accession,
            paths={header.uid: header.path for header in exam.headers if header.path.parent != dataset_directory},
        )
        for exam in exams
    ]
