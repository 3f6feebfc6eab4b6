"""The data, directories and options of one training run."""

import fcntl
import hashlib
import json
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from algorithms.labelled import Case, find_training_patients
from algorithms.methods import MethodSelection
from algorithms.models import (
    MANIFEST_FILENAME,
    TRAINING_IMAGES_RECORD,
    ModelError,
    ModelRepository,
    compute_image_key,
    read_training_image_keys,
)
from algorithms.view import ViewContext

type Arrays = dict[str, NDArray[Any]]


class NotEnoughLabelsError(Exception):
    """The data set lacks labels that a training task needs. The message names them."""


def iterate_without_progress[Item](items: Sequence[Item], _description: str) -> Iterator[Item]:
    return iter(items)


@dataclass
class TrainingRun:
    cases: Sequence[Case]  # the training set
    held_out: Sequence[Case]  # other patients, for the score weights and the thresholds only
    output_directory: Path
    work_directory: Path  # checkpoints and per-image caches
    choices: Sequence[str] = ()  # the user's `--method` options
    seed: int = 0
    step_multiplier: float = 1.0  # scales the number of training steps
    progress: Callable[[Sequence[Any], str], Iterable[Any]] = iterate_without_progress
    previous_run: Self | None = None  # a finished run on fewer patients, whose checkpoints this run continues

    def __post_init__(self) -> None:
        self.output_directory.mkdir(parents=True, exist_ok=True)
        self.work_directory.mkdir(parents=True, exist_ok=True)
        if not (self.output_directory / MANIFEST_FILENAME).exists():
            empty = {"name": self.output_directory.resolve().name, "version": "1", "models": {}}
            (self.output_directory / MANIFEST_FILENAME).write_text(json.dumps(empty), "utf-8")

    def create_all_patients_run(self, output_directory: Path) -> Self:
        """Return the run that continues this one with the held-out patients included."""
        cases = [*self.cases, *self.held_out]
        return replace(
            self,
            cases=cases,
            held_out=(),
            output_directory=output_directory,
            work_directory=self.work_directory / "all-patients",
            previous_run=self,
        )

    def list_unseen_cases(self) -> list[Case]:
        """Return the held-out cases, without the patients that any model in use was trained on."""
        seen_patients = find_training_patients(self.held_out, ModelRepository(self.output_directory))
        return [case for case in self.held_out if case.patient_key not in seen_patients]

    def copy_models(self, source: Path) -> None:
        manifest, output_manifest = (
            json.loads((directory / MANIFEST_FILENAME).read_text("utf-8"))
            for directory in (source, self.output_directory)
        )
        # The thresholds would not fit a mixture of two runs.
        if foreign_models := output_manifest["models"].keys() - manifest["models"].keys():
            raise ModelError(
                f"{self.output_directory} holds another run's model {min(foreign_models)}: name a new directory"
            )
        for record in manifest["models"].values():
            for file in record["files"]:
                shutil.copyfile(source / file, self.output_directory / file)
        (self.output_directory / MANIFEST_FILENAME).write_text(
            json.dumps(manifest | {"name": self.output_directory.resolve().name}), "utf-8"
        )

    @cached_property
    def digest(self) -> str:
        """A cache key for this run's cases and options: protocols fit several subsets in one work directory."""
        run = [self.seed, self.step_multiplier, list(self.choices), sorted(case.uid for case in self.cases)]
        return hashlib.sha256(json.dumps(run).encode()).hexdigest()[:12]

    def create_view_loader(self, *choices: str) -> Callable[[Case], ViewContext]:
        """Return a loader that uses the task's `choices`, then the user's, and the models trained so far."""
        methods, models = self.select_methods(*choices), ModelRepository(self.output_directory)
        return lambda case: ViewContext(case.load(), methods, models)

    def select_methods(self, *choices: str) -> MethodSelection:
        return MethodSelection.from_choices([*choices, *self.choices], training=True)

    def load_or_compute(self, name: str, case: Case, compute: Callable[[], Arrays]) -> Arrays:
        """Cache `compute()` on disk, so that an interrupted run resumes. `name` must cover all of its inputs."""
        path = self.work_directory / name / f"{hashlib.sha256(f'{case.uid} {case.file}'.encode()).hexdigest()[:24]}.npz"
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            temporary_path = path.with_suffix(".part.npz")
            np.savez(temporary_path, allow_pickle=False, **compute())
            temporary_path.replace(path)
        with np.load(path) as npz_file:
            return dict(npz_file)

    def create_cached_preprocessor(
        self, name: str, prepare: Callable[[ViewContext, Case], Arrays], *choices: str
    ) -> Callable[[Case], Arrays]:
        """Return a function from a case to its training arrays, which loads the image only on a cache miss."""
        load_view = self.create_view_loader(*choices)
        return lambda case: (self.previous_run or self).load_or_compute(
            name, case, lambda: prepare(load_view(case), case)
        )

    def record_training_images(self, inherited: Iterable[int] = ()) -> None:
        """Record the training images, and `inherited` keys, so that `evaluate` and `calibrate` can exclude them."""
        keys = {
            *(compute_image_key(case.uid) for case in self.cases),
            *read_training_image_keys(self.output_directory),
            *inherited,
        }
        self.save_model(TRAINING_IMAGES_RECORD, upstream={}, arrays={"fitted": np.array(sorted(keys), np.uint64)})

    def save_model(
        self,
        name: str,
        *,
        upstream: Mapping[str, str],
        graph: bytes | None = None,
        arrays: Arrays | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        """Store a model, with the methods (stage -> name) whose output it was fitted on."""
        files = []
        if graph is not None:
            files.append(f"{name}.onnx")
            (self.output_directory / files[-1]).write_bytes(graph)
        if arrays is not None:
            files.append(f"{name}.npz")
            np.savez_compressed(self.output_directory / files[-1], allow_pickle=False, **arrays)
        record = {
            "files": files,
            "upstream": dict(upstream),
            "folds": sorted({case.fold for case in self.cases}),
            "settings": dict(settings or {}),
        }
        with (self.output_directory / MANIFEST_FILENAME).open("r+", encoding="utf-8") as file:
            fcntl.flock(file, fcntl.LOCK_EX)  # tasks may run concurrently
            manifest = json.load(file)
            manifest["models"][name] = record
            file.seek(0)
            file.write(json.dumps(manifest, indent=1, sort_keys=True) + "\n")
            file.truncate()


def to_onnx_graph(estimator: Any, feature_count: int) -> bytes:
    """Serialise a fitted scikit-learn estimator as ONNX, for `ModelRepository.predict_probabilities`."""
    from skl2onnx import to_onnx
    from sklearn.base import is_classifier

    options = {"zipmap": False} if is_classifier(estimator) else None
    graph: bytes = to_onnx(estimator, np.zeros((1, feature_count), np.float32), options=options).SerializeToString()
    return graph
