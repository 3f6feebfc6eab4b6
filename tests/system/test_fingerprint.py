"""Scores must not change under one fingerprint, because sites' calibrations are valid for a fingerprint.

Run this module to record the scores of a new fingerprint.
"""

import copy
import json
import math
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

import node
from algorithms.pipeline import Pipeline
from node.demo.phantom import create_synthetic_exam
from tests.support import dicom

BASELINES_PATH = Path(__file__).with_name("fingerprint_scores.json")
RECORD_COMMAND = "python -m tests.system.test_fingerprint"
SCORE_TOLERANCE = 0.01  # rounding differs between processors by up to 0.006
# Rounding also shifts a weak candidate's outline, and with it the lesion network's crop: by up to 0.04 in malignancy,
# measured with OpenCV's and NumPy's AVX2 code disabled.
MALIGNANCY_TOLERANCE = 0.06
POSITION_TOLERANCE_MM = 2.0
MIN_REQUIRED_SCORE = 0.15  # rounding can move a weaker finding across the detector's cut-off


def measure_phantom():
    """Return the breasts and findings of two phantoms. The one without lesions has unsaturated breast scores."""
    breasts, findings = {}, {}
    for phantom_name, has_lesions in (("lesions", True), ("normal", False)):
        with TemporaryDirectory() as directory:
            (exam,) = node.analyse(
                dicom.save_datasets(create_synthetic_exam(lesions=has_lesions), Path(directory)), workers=0
            )
        for breast in exam.as_json()["breasts"]:
            breasts[f"{phantom_name} {breast['laterality']}"] = {key: breast[key] for key in ("score", "density")}
        for view in (marked.view for marked in exam.views):
            findings[f"{phantom_name} {view.laterality}-{view.projection}"] = [
                {
                    "kind": finding.kind,
                    "x_mm": round(finding.center_mm[0], 1),
                    "y_mm": round(finding.center_mm[1], 1),
                    "score": round(finding.score, 4),
                    "malignancy": round(finding.malignancy, 4),
                }
                for finding in view.findings
            ]
    return {"breasts": breasts, "findings": findings}


def is_same_finding(first, second):
    distance_mm = math.hypot(first["x_mm"] - second["x_mm"], first["y_mm"] - second["y_mm"])
    return (
        first["kind"] == second["kind"]
        and distance_mm <= POSITION_TOLERANCE_MM
        and abs(first["score"] - second["score"]) <= SCORE_TOLERANCE
        and abs(first["malignancy"] - second["malignancy"]) <= MALIGNANCY_TOLERANCE
    )


def list_differences(expected, actual):
    differences = [
        f"{name}: recorded {breast}, measured {actual['breasts'].get(name)}"
        for name, breast in expected["breasts"].items()
        if actual["breasts"].get(name) != pytest.approx(breast, abs=MALIGNANCY_TOLERANCE)
    ]
    for label, source, target in (("recorded", expected, actual), ("measured", actual, expected)):
        differences += [
            f"{name}: no match for the {label} finding {finding}"
            for name, findings in source["findings"].items()
            for finding in findings
            if finding["score"] >= MIN_REQUIRED_SCORE
            and not any(is_same_finding(finding, candidate) for candidate in target["findings"].get(name, []))
        ]
    return differences


def read_baseline(path=BASELINES_PATH):
    fingerprint = Pipeline().provenance.fingerprint
    baselines = json.loads(path.read_text())
    assert fingerprint in baselines, f"fingerprint {fingerprint} has no recorded scores: run `{RECORD_COMMAND}`"
    return baselines[fingerprint]


def record_baseline(path=BASELINES_PATH):
    fingerprint = Pipeline().provenance.fingerprint
    baselines = json.loads(path.read_text())
    if fingerprint in baselines:
        sys.exit(f"fingerprint {fingerprint} is already recorded: if scores changed, increment pipeline.REVISION first")
    path.write_text(json.dumps(baselines | {fingerprint: measure_phantom()}, indent=1) + "\n")


@pytest.mark.slow
def test_phantom_scores_match_the_baseline_of_the_fingerprint():
    differences = list_differences(read_baseline(), measure_phantom())
    assert not differences, "\n".join(
        [
            "Scores changed but the fingerprint did not. Revert the change, or increment REVISION in "
            f"algorithms/pipeline.py and run `{RECORD_COMMAND}`.",
            *differences,
        ]
    )


@pytest.mark.parametrize(("score_offset", "offset", "difference_count"), [(0.006, 0.04, 0), (0.02, 0, 2), (0, 0.07, 3)])
def test_tolerance_accepts_rounding_and_rejects_larger_changes(score_offset, offset, difference_count):
    expected = read_baseline()
    actual = copy.deepcopy(expected)
    actual["breasts"]["normal L"]["score"] += offset
    actual["findings"]["lesions R-CC"][0]["malignancy"] -= offset
    actual["findings"]["lesions R-CC"][0]["score"] -= score_offset
    assert len(list_differences(expected, actual)) == difference_count


def test_unrecorded_fingerprint_fails_and_names_the_record_command(tmp_path):
    (path := tmp_path / "scores.json").write_text("{}")
    with pytest.raises(AssertionError, match=RECORD_COMMAND):
        read_baseline(path)


def test_recording_does_not_overwrite_an_existing_fingerprint(tmp_path):
    content = json.dumps({Pipeline().provenance.fingerprint: {}})
    (path := tmp_path / "scores.json").write_text(content)
    with pytest.raises(SystemExit, match="already recorded"):
        record_baseline(path)
    assert path.read_text() == content


if __name__ == "__main__":
    record_baseline()
