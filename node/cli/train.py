"""`mammocad train`: fit the models on a labelled dataset."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from node.cli.batch_options import MethodOption, create_progress_bar
from node.cli.dataset_options import DatasetArgument, convert_dataset_errors, read_patient_list
from node.cli.exits import exit_with_error, exit_with_usage_error

HELD_OUT_FOLD = 0

OutputDirectoryOption = Annotated[
    Path, typer.Option("--out", metavar="DIR", help="The output directory. The models take its name.")
]
FineTuneOption = Annotated[
    bool, typer.Option("--fine-tune", help="Adapt the shipped detectors; an outcome for each breast is enough.")
]
OnlyOption = Annotated[
    list[str] | None, typer.Option("--only", metavar="MODEL", help="Fit only this model. Repeatable.")
]
HoldOutOption = Annotated[
    Path | None,
    typer.Option(
        "--hold-out",
        metavar="FILE",
        help="Hold out these patients, one SOURCE/PATIENT per line, instead of one in five.",
    ),
]
AllPatientsOption = Annotated[
    Path | None,
    typer.Option(
        "--all-patients", metavar="DIR", help="Then continue training the networks on all patients, into DIR."
    ),
]


def train_models(
    dataset_directory: DatasetArgument,
    output_directory: OutputDirectoryOption,
    fine_tune: FineTuneOption = False,
    task_names: OnlyOption = None,
    hold_out_file: HoldOutOption = None,
    all_patients_directory: AllPatientsOption = None,
    methods: MethodOption = None,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    step_multiplier: Annotated[
        float, typer.Option("--effort", min=0.001, help="Scales the networks' training steps.")
    ] = 1.0,
) -> None:
    """Fit models on a labelled dataset. Run the same command again to resume."""
    from algorithms.methods import MethodSelection, UnknownMethodError
    from algorithms.models import ModelError
    from algorithms.training.run import NotEnoughLabelsError, TrainingRun
    from algorithms.training.tasks import (
        FINE_TUNING_TASKS,
        TRAINING_TASKS,
        run_training_tasks,
        select_tasks,
        train_on_all_patients,
    )
    from node.datasets import check_image_files, read_cases, select_patients
    from node.images import UnreadableFileError, UnusableImageError

    tasks, choices = FINE_TUNING_TASKS if fine_tune else TRAINING_TASKS, methods or []
    if unknown_names := [name for name in task_names or [] if name not in tasks]:
        exit_with_usage_error(f"--only must be one of {', '.join(tasks)}, not {unknown_names[0]!r}")
    if all_patients_directory and all_patients_directory.resolve() == output_directory.resolve():
        exit_with_usage_error(
            "--all-patients needs a directory other than --out, whose models exclude the held-out patients"
        )
    try:
        MethodSelection.from_choices(choices, training=True)
    except UnknownMethodError as error:
        exit_with_usage_error(error)
    with convert_dataset_errors():
        cases = read_cases(dataset_directory)
        check_image_files(dataset_directory, cases)
        held_out_cases = (
            select_patients(cases, read_patient_list(hold_out_file), hold_out_file)
            if hold_out_file
            else [case for case in cases if case.fold == HELD_OUT_FOLD]
        )
    held_out_patients = {case.patient_key for case in held_out_cases}  # includes each patient's crops and views
    tasks = select_tasks(tasks, task_names or [])
    run_name = _compute_run_name(
        dataset_directory, sorted(held_out_patients), fine_tune, choices, seed, step_multiplier
    )
    try:
        training_run = TrainingRun(
            cases=[case for case in cases if case.patient_key not in held_out_patients],
            held_out=[case for case in cases if case.patient_key in held_out_patients],
            output_directory=output_directory,
            work_directory=output_directory / "work" / run_name,
            choices=choices,
            seed=seed,
            step_multiplier=step_multiplier,
            progress=track_progress,
        )
        run_training_tasks(tasks, training_run, typer.echo)
        if all_patients_directory:
            train_on_all_patients(tasks, training_run, all_patients_directory, typer.echo)
    except ModuleNotFoundError as error:
        exit_with_error(f"training needs {error.name}: install mammocad with the extra `train`")
    except (NotEnoughLabelsError, ModelError, UnreadableFileError, UnusableImageError, OSError) as error:
        exit_with_error(error)
    directories = f"{output_directory} and {all_patients_directory}" if all_patients_directory else output_directory
    typer.echo(
        f"The models are in {directories}. "
        f"When you are done, delete {output_directory / 'work'}: it holds copies of the images."
    )


def _compute_run_name(dataset_directory: Path, *options: object) -> str:
    """Hash the labels, `options` and the pipeline's revision, so that a run resumes only with identical inputs."""
    from algorithms.pipeline import REVISION

    digest = hashlib.sha256(json.dumps([REVISION, *options]).encode())
    for csv_file in (dataset_directory / "images.csv", dataset_directory / "regions.csv"):
        digest.update(csv_file.read_bytes() if csv_file.exists() else b"")
    return digest.hexdigest()[:12]


def track_progress(items: Sequence[Any], description: str) -> Iterator[Any]:
    with create_progress_bar() as progress:
        if progress.disable:
            typer.echo(f"{description} ({len(items)})", err=True)
        yield from progress.track(items, description=description)
