"""The tasks of `mammocad train`, in order: a later task is trained on the output of the earlier ones."""

from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from pkgutil import resolve_name

from algorithms.training.operating_point import transfer_operating_points
from algorithms.training.run import TrainingRun

# Named rather than imported, so that the papers' models can be fitted without PyTorch.
TRAINING_TASKS = {
    "sple": "algorithms.training.sple:fit_sple",
    "anatomy": "algorithms.training.networks.anatomy:fit_anatomy_network",
    "density": "algorithms.training.networks.density:fit_density_network",
    "masses": "algorithms.training.detection.masses:fit_mass_networks",
    "calcifications": "algorithms.training.networks.calcifications:fit_calcification_network",
    "clusters": "algorithms.training.detection.clusters:fit_cluster_network",
    "contour": "algorithms.training.networks.contour:fit_contour_network",
    "lesions": "algorithms.training.networks.lesions:fit_lesion_network",
    "score-weights": "algorithms.training.score_weights:fit_score_weights",
    "density-knn": "algorithms.training.density_knn:fit_density_knn",
    "bayesian-surprise": "algorithms.training.detectors:fit_bayesian_surprise",
    "iris-filter": "algorithms.training.detectors:fit_iris_filter",
    "density-split": "algorithms.training.screening:fit_density_split",
    "birads": "algorithms.training.birads:fit_birads_models",
    "mass-malignancy": "algorithms.training.lesion_classifiers:fit_mass_malignancy",
    "cluster-malignancy": "algorithms.training.lesion_classifiers:fit_cluster_malignancy",
    "surrounding-texture": "algorithms.training.lesion_classifiers:fit_surrounding_texture",
    "shape-mlp": "algorithms.training.lesion_classifiers:fit_shape",
    "sparse-representation": "algorithms.training.sparse:fit_sparse_representation",
    "thresholds": "algorithms.training.operating_point:fit_operating_point",
    "thesis-thresholds": "algorithms.training.operating_point:fit_thesis_operating_point",
    "ga-thresholds": "algorithms.training.operating_point:fit_ga_operating_point",
}
FINE_TUNING_TASKS = {
    "masses": "algorithms.training.detection.masses:fine_tune_mass_networks",
    "thresholds": TRAINING_TASKS["thresholds"],
}
NETWORK_TASKS = {"anatomy", "density", "masses", "calcifications", "clusters", "contour", "lesions"}
SCORE_CHANGING_TASKS = NETWORK_TASKS - {"density"} | {"score-weights"}


def select_tasks(tasks: Mapping[str, str], names: Collection[str]) -> dict[str, str]:
    """Return the tasks in `names`, or all. A task that changes scores also needs new thresholds."""
    selected = {*names, "thresholds"} if SCORE_CHANGING_TASKS.intersection(names) else names or tasks
    return {name: function for name, function in tasks.items() if name in selected}


def run_training_tasks(
    tasks: Mapping[str, str], training_run: TrainingRun, report_status: Callable[[str], object]
) -> None:
    """Run each task that has no completion marker in the work directory."""
    training_run.record_training_images()
    for name, function in tasks.items():
        marker_file = training_run.work_directory / f"{name}.finished"
        if marker_file.exists() and not name.endswith("thresholds"):
            report_status(f"{name}: already fitted")
            continue
        resolve_name(function)(training_run)
        marker_file.touch()
        report_status(f"{name}: fitted")


def train_on_all_patients(
    tasks: Mapping[str, str], previous_run: TrainingRun, output_directory: Path, report_status: Callable[[str], object]
) -> None:
    """Copy the models of `previous_run` and continue training its networks on all patients, keeping thresholds."""
    training_run = previous_run.create_all_patients_run(output_directory)
    training_run.copy_models(previous_run.output_directory)
    training_run.record_training_images()
    for name, function in tasks.items():
        if name in NETWORK_TASKS:
            resolve_name(function)(training_run)
            report_status(f"{name}: fitted on all patients")
    transfer_operating_points(previous_run, training_run)
