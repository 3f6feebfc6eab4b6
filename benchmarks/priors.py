"""Measure the comparison with priors on the source `inbreast` of a labelled directory.

    python -m benchmarks.priors DATASET --views 60 --seed 0 --fold 0

Each view gets simulated masses and clusters, and is compared with a warped copy in which each is absent, smaller,
equal or larger. Its labelled masses are left unchanged. It is also compared with the same view of another patient.
The two folds have no patient in common: develop on fold 0, and report fold 1.
"""

import argparse
import csv
import time
from collections import Counter, defaultdict
from dataclasses import replace
from datetime import date
from pathlib import Path

import cv2
import numpy as np
from pydicom import dcmread
from pydicom.uid import generate_uid

from algorithms.findings import Assessment, BreastAssessment, Finding, ViewAssessment
from algorithms.geometry import create_ellipse, to_point
from algorithms.mammogram import MAX_PIXEL_VALUE
from algorithms.priors.comparison import compare_with_prior
from algorithms.priors.registration import PIXEL_MM, ComparableView
from benchmarks.analyse import measure_wall_seconds
from node.images import read_mammogram
from tests.support import dicom, priors

PRIOR_SCALES = {"new": 0, "larger": 1 / 1.5, "stable": 1, "smaller": 1.5}  # the prior's diameter / the current one
MIN_SEPARATION_MM = 28
MIN_EDGE_DISTANCE_MM = 14


def measure_time_ratio(exams, work_directory):
    """Return the time of `analyse` with a prior for each exam, divided by the time without."""
    for exam in exams:
        images, study_uid = [dcmread(path) for path in exam.iterdir()], generate_uid()
        for image in images:
            dicom.update_attributes(image, StudyInstanceUID=study_uid, StudyDate="19990101")
            image.SOPInstanceUID = image.file_meta.MediaStorageSOPInstanceUID = generate_uid()
        dicom.save_datasets(images, work_directory / "priors")
    command = ("-m", "node", "analyse", *exams, "--out")
    seconds = measure_wall_seconds(*command, work_directory / "compared", "--priors", work_directory / "priors")
    assert all(b'"prior": {' in path.read_bytes() for path in work_directory.glob("compared/*/result.json"))
    return seconds / measure_wall_seconds(*command, work_directory / "uncompared")


def classify_findings(current, prior, findings):
    view = ViewAssessment(current.uid, current.laterality, current.projection, current.frame, None, findings=findings)
    assessment = Assessment(None, (view,), (BreastAssessment(current.laterality, None, None, None),))
    compared = compare_with_prior(assessment, {current.uid: current}, [prior], "1", date.min)
    return [finding.comparison and finding.comparison.change for finding in compared.views[0].findings]


def simulate_pair(mammogram, labelled_findings, rng):
    """Return the current view, its prior, and each finding with its description and true change."""
    pixel_mm = mammogram.frame.pixel_mm
    current, prior = (mammogram.pixels / np.float32(MAX_PIXEL_VALUE) for _ in range(2))
    distances_mm = PIXEL_MM * cv2.distanceTransform(np.pad(ComparableView(mammogram).mask, 1).view("u1"), 2, 3)
    positions_mm = np.argwhere(distances_mm > MIN_EDGE_DISTANCE_MM)[:, ::-1] * PIXEL_MM
    truths = dict.fromkeys(labelled_findings, ("Labelled mass", "stable"))
    cases = [(kind, change) for kind in ("Mass", "Cluster") for change in PRIOR_SCALES]
    for index in rng.permutation(len(cases)):
        for finding in truths:
            separation_mm = max(MIN_SEPARATION_MM, finding.size_mm)
            positions_mm = positions_mm[np.linalg.norm(positions_mm - finding.center_mm, axis=1) > separation_mm]
        if not len(positions_mm):
            break
        (kind, change), center_mm = cases[index], to_point(rng.choice(positions_mm))
        scale, contrast = PRIOR_SCALES[change], rng.uniform(0.1, 0.2)
        if kind == "Mass":
            size = rng.uniform(8, 18)
            add_lesion, prior_size = priors.add_mass, size * scale
        else:
            size = int(rng.integers(8, 16))
            add_lesion, prior_size = priors.add_cluster, round(size * scale**2)
        truths[add_lesion(current, pixel_mm, center_mm, size, contrast)] = kind, change
        if scale:
            add_lesion(prior, pixel_mm, center_mm, prior_size, contrast)
    warped = priors.warp_pixels(prior, pixel_mm, rng)
    return priors.replace_pixels(mammogram, current), priors.replace_pixels(mammogram, warped), truths


def perturb_outline(finding, relative_error, rng):
    """Simulate a detector: each axis is scaled and shifted by up to `relative_error` of the finding's radius."""
    scales, shifts = rng.uniform(-relative_error, relative_error, (2, 2))
    center_mm = to_point(finding.center_mm + shifts * finding.size_mm / 2)
    outline_mm = (finding.outline_mm - finding.center_mm) * (1 + scales) + center_mm
    return replace(finding, center_mm=center_mm, outline_mm=outline_mm)


def read_labelled_masses(regions, file, mammogram):
    for region in regions:
        if (region["file"], region["kind"]) == (file, "mass"):
            x, y, width, height = (float(region[key]) for key in "xywh")
            outline_mm = mammogram.frame.from_stored(create_ellipse((x + width / 2, y + height / 2), (width, height)))
            yield Finding("mass", to_point(outline_mm.mean(axis=0)), outline_mm, 1, 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--views", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--fold", type=int, choices=(0, 1), default=0)
    parser.add_argument("--outline-error", type=float, default=0.2, help="as a fraction of each finding's radius")
    options = parser.parse_args()
    images, regions = (
        list(csv.DictReader((options.dataset / name).read_text().splitlines()))
        for name in ("images.csv", "regions.csv")
    )
    images = [row for row in images if row["source"] == "inbreast"]
    patients = sorted({row["patient"] for row in images})[options.fold :: 2]
    images = [row for row in images if row["patient"] in patients]
    rng = np.random.default_rng(options.seed)
    counts, cpu_seconds = defaultdict(Counter), 0
    for row in rng.choice(images, options.views, replace=False):
        mammogram = read_mammogram(options.dataset / row["file"])
        current, prior, truths = simulate_pair(mammogram, read_labelled_masses(regions, row["file"], mammogram), rng)
        findings = tuple(perturb_outline(finding, options.outline_error, rng) for finding in truths)
        started = time.process_time()
        changes = classify_findings(current, prior, findings)
        cpu_seconds += time.process_time() - started
        for truth, change in zip(truths.values(), changes, strict=True):
            counts[truth][change] += 1
        same_views = [other for other in images if all(other[key] == row[key] for key in ("laterality", "view"))]
        other = rng.choice([other for other in same_views if other["patient"] != row["patient"]])
        other_view = read_mammogram(options.dataset / other["file"])
        counts["Other patient", "null"].update(classify_findings(current, other_view, findings))
    print(f"| Lesion | Truth | {' | '.join(PRIOR_SCALES)} | null |\n{'| --- ' * 7}|")
    for (kind, truth), row in sorted(counts.items()):
        print(f"| {kind} | {truth} | {' | '.join(str(row[change]) for change in (*PRIOR_SCALES, None))} |")
    print(f"\n{cpu_seconds / options.views:.2f} s of CPU time for each view")


if __name__ == "__main__":
    main()
