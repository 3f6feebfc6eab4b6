"""Measure every method on the held-out patients, and write the tables of docs/methods.md.

    python -m benchmarks.methods CORPUS --models DIR [--only stages|choices] [--patients N] [--page FILE]

`stages` runs the models in DIR through `analyse` and `describe`: some bundled networks have seen every patient.
`choices` refits a classifier for each of `train`'s choices on the other patients. `--patients` limits each source.
"""

import argparse
import re
import time
import timeit
from collections import defaultdict
from functools import cache
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np

from algorithms.analyser_options import AnalyserOptions
from algorithms.features.library import measure
from algorithms.features.region import Region
from algorithms.methods import MethodSelection, Stage
from algorithms.protocols.cross_validation import EXPERIMENT_FACTORIES, compute_metric_samples
from algorithms.training.run import TrainingRun
from benchmarks.method_rows import CHOICES, STAGE_RUNS, STAGES
from node.batch.executors import open_executor
from node.batch.runner import AnalyserSpec
from node.cli.train import HELD_OUT_FOLD
from node.datasets import read_cases
from node.evaluation import runner

PAGE = Path(__file__).parents[1] / "docs" / "methods.md"
VIEW_SOURCES = ("inbreast", "mias", "ddsm-tissue")
REGION_SIDES = {"screening-features": 256, "texture-features": 88, "mass-features": 128, "cluster-features": 300}


class MethodProfiler:
    """Records the CPU time of each method call, excluding nested method calls."""

    def __init__(self):
        self.seconds = defaultdict(list)
        self._attributed_seconds = 0.0

    def patch_methods(self):
        get_method = MethodSelection.__getitem__

        def get_timed_method(methods, stage):
            method, name = get_method(methods, stage), stage if isinstance(stage, str) else stage.name

            def call_timed(*arguments):
                start = time.process_time() - self._attributed_seconds
                result = method(*arguments)
                own_seconds = time.process_time() - self._attributed_seconds - start
                self._attributed_seconds += own_seconds
                self.seconds[f"{name}={methods.names[name]}"].append(own_seconds)
                return result

            return call_timed

        return patch.object(MethodSelection, "__getitem__", get_timed_method)


def generate_stages_table(dataset_directory, cases, models_directory):
    unseen = [case for case in cases if case.fold == HELD_OUT_FOLD]
    outlined = [case for case in cases if any(label.outline is not None for label in case.get_labels("mass"))]
    views = [case for case in unseen if case.source in VIEW_SOURCES]
    lesions = [case for case in unseen if case.is_crop] + outlined
    profiler, measured = MethodProfiler(), {}
    with profiler.patch_methods(), open_executor(0) as executor:
        for command, choices in STAGE_RUNS:
            analyser_spec = AnalyserSpec.from_options(AnalyserOptions(tuple(choices), models_directory))
            arguments = executor, analyser_spec, _iterate_without_progress
            if command == "analyse":
                results = runner.analyse_cases(dataset_directory, views, *arguments)
                evaluation = runner.Evaluation.from_results(views, {}, results, ())
            else:
                descriptions = runner.describe_labelled_lesions(dataset_directory, lesions, *arguments)
                evaluation = runner.Evaluation.from_results(lesions, {}, (), descriptions)
            for name, metric in evaluation.iterate_metrics():
                for stage, method in MethodSelection.from_choices(choices).names.items():
                    measured.setdefault((f"{stage}={method}", name), metric)
                measured[choices, name] = metric

    yield "Method", "Paper", "Figure", "Ours", "Default", "Cases", "Time", "Why it differs"
    for row in STAGES:
        actual, default = (measured.get((key, row.metric)) for key in (row.choice, ("default",)))
        values = (f"{metric.value:.2f}" if metric else "" for metric in (actual, default))
        count, seconds = actual.count if actual else "", profiler.seconds[row.choice]
        metric = row.metric and f"`{row.metric}`"
        yield f"`{row.choice}`", row.paper, metric, *values, count, _format_milliseconds(seconds), row.reason


def generate_choices_table(cases, work_directory):
    @cache
    def compute_held_out_metrics(classifier, choice):
        """Return the held-out metrics of `classifier`, fitted on the other patients with `choice`."""
        training_run = TrainingRun(cases, (), work_directory / "models", work_directory, choice)
        training_run.digest = "benchmark"  # all choices use the shipped detectors, so their findings stay cached
        values = defaultdict(list)
        for experiment in EXPERIMENT_FACTORIES[classifier](training_run):
            unseen = np.array([case.fold == HELD_OUT_FOLD for case in experiment.table.cases])
            test = experiment.table[unseen]
            if unseen.any():
                predicted = experiment.fit_estimator(experiment.table[~unseen]).predict(test.X)
                for metric, case_values in compute_metric_samples(test, predicted).items():
                    values[metric].extend(case_values)
        return values

    def format_means(values, names):
        return ", ".join(f"{np.mean(values[name]):.2f}" if name in values else "none" for name in names)

    yield "Choice", "Refitted", "Paper", "Figure", "Ours", "Shipped choice", "Cases", "Time"
    for row in CHOICES:
        actual, shipped = (
            compute_held_out_metrics(row.classifier, () if row.is_shipped else (row.choice,)),
            compute_held_out_metrics(row.classifier, ()),
        )
        count = max(map(len, actual.values()), default=0)
        cells = (
            row.paper,
            ", ".join(row.metrics),
            format_means(actual, row.metrics),
            format_means(shipped, row.metrics),
            count,
        )
        yield (
            f"`{row.choice}`",
            f"`{row.classifier}`",
            *cells,
            _format_milliseconds(measure_feature_seconds(row.choice)),
        )


def measure_feature_seconds(choice):
    """Time a feature set on a region of typical size: a breast's bounding box, a tissue patch or a lesion."""
    stage, name = choice.split("=")
    if not stage.endswith("-features"):
        return []
    side, rng = REGION_SIDES[stage], np.random.default_rng(0)
    pixels = rng.random((side, side), np.float32)
    mask = np.hypot(*np.indices((side, side)) - side / 2) < 0.4 * side
    spots_mm, names = rng.uniform(0, side / 10, (30, 2)), Stage[list[str]](stage).load_method(name)
    return timeit.repeat(
        lambda: measure(Region(pixels, mask, 0.1, spots_mm), names), timer=time.process_time, repeat=3, number=1
    )


def _format_milliseconds(seconds):
    return f"{max(1, round(median(seconds) * 1000))} ms" if seconds else ""


def _iterate_without_progress(items, _count, _description):
    return items


def write_table(page, name, rows):
    """Print the table, and write it between the two `<!-- name -->` markers of `page`."""
    lines = []
    for row in rows:
        lines.append(f"| {' | '.join(map(str, row))} |")
        print(lines[-1], flush=True)
    heading, *body = lines
    table = "\n".join([heading, re.sub(r"[^|]+", " --- ", heading), *body])
    before, _, after = page.read_text("utf-8").split(marker := f"<!-- {name} -->")
    page.write_text(f"{before}{marker}\n{table}\n{marker}{after}", "utf-8")


def select_first_patients(cases, patient_count):
    patient_indices = defaultdict(dict)
    for case in cases:
        patient_indices[case.source].setdefault(case.patient_key, len(patient_indices[case.source]))
    return [
        case
        for case in cases
        if patient_count is None or patient_indices[case.source][case.patient_key] < patient_count
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--models", type=Path, required=True, metavar="DIR", help="the `--out` of `mammocad train`")
    parser.add_argument("--only", choices=("stages", "choices"))
    parser.add_argument("--patients", type=int, metavar="N")
    parser.add_argument("--page", type=Path, default=PAGE)
    arguments = parser.parse_args()
    cases = select_first_patients(read_cases(arguments.corpus), arguments.patients)
    if arguments.only != "choices":
        write_table(arguments.page, "stages", generate_stages_table(arguments.corpus, cases, arguments.models))
    if arguments.only != "stages":
        with TemporaryDirectory() as work_directory:
            write_table(arguments.page, "choices", generate_choices_table(cases, Path(work_directory)))


if __name__ == "__main__":
    main()
