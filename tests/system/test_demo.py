import json
import os
import re
import subprocess
import sys
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest
from pydicom import dcmread

from node.demo.phantom import MASS_CENTERS_MM
from node.demo.tomosynthesis import DEMO_FOCAL_INDICES
from sr_templates.catalogue import SOP_CLASSES
from tests.support import dicom

pytestmark = pytest.mark.slow


def start_demo(temporary_directory, *arguments):
    """Start `mammocad demo` with TMPDIR set to `temporary_directory`, so that tests can detect leftover files."""
    temporary_directory.mkdir(exist_ok=True)
    command = [sys.executable, "-m", "node", "demo", *map(str, arguments)]
    environment = os.environ | {"TMPDIR": str(temporary_directory)}
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=environment)


def test_demo_marks_the_mass_of_the_synthetic_exam(tmp_path):
    demo = start_demo(tmp_path)
    stdout, stderr = demo.communicate(timeout=600)
    assert demo.returncode == 0, stderr
    overview_file = Path(re.search(r"^Overview image: (.+)$", stdout, re.MULTILINE)[1])
    assert overview_file.read_bytes().startswith(b"\x89PNG")
    assert list(tmp_path.glob("mammocad-*")) == [overview_file.parents[1]]
    assert {dcmread(path).SOPClassUID for path in overview_file.parent.glob("*.dcm")} == set(SOP_CLASSES.values())
    assert re.search(r"Lesion \d: \d+ mm mass.* L-CC and L-MLO, upper outer quadrant", stdout)
    result = json.loads(overview_file.with_name("result.json").read_text())
    assert (result["status"], result["decision"]) == ("analysed", "suspicious")
    for image in result["images"]:
        if center_mm := MASS_CENTERS_MM.get((image["laterality"], image["view"])):
            top_finding = image["findings"][0]
            assert np.linalg.norm(np.multiply(top_finding["center"], image["pixel_spacing_mm"]) - center_mm) < 5


def test_demo_reports_a_given_exam_and_serves_the_console_until_sigterm(tmp_path):
    image = dicom.create_mammogram()
    image.PixelData = bytes(len(image.PixelData))
    (path,) = dicom.save_datasets([image], tmp_path / "exam")
    path.with_name("notes.txt").write_text("not an image")
    demo = start_demo(tmp_path / "temporary", path.parent, "--out", tmp_path / "out", "--console")
    try:
        stdout = ""
        while "administrator" not in stdout and (line := demo.stdout.readline()):
            stdout += line
        assert "Exam not analysed." in stdout
        assert dcmread(tmp_path / "out/results/cad_sr.dcm").PatientID == image.PatientID
        url = re.search(r"Console: (http://127\.0\.0\.1:\d+)", stdout)[1]
        assert httpx.get(f"{url}/login", timeout=120, trust_env=False).status_code == 200
        children = psutil.Process(demo.pid).children(recursive=True)
    finally:
        demo.terminate()
        _, stderr = demo.communicate(timeout=120)
    assert "Skipped 1 file: not DICOM" in stderr
    assert "Traceback" not in stderr
    assert not psutil.wait_procs(children, timeout=60)[1]
    assert not list((tmp_path / "temporary").glob("mammocad-*"))


def test_directory_without_mammograms_gives_one_line_error(tmp_path):
    (tmp_path / "notes.txt").write_text("not an image")
    demo = start_demo(tmp_path, tmp_path)
    stdout, stderr = demo.communicate(timeout=120)
    assert (demo.returncode, stdout) == (1, "")
    assert stderr.endswith("mammocad: no DICOM file could be read in the given paths\n")


def test_tomosynthesis_demo_marks_the_mass_on_its_slice(tmp_path):
    demo = start_demo(tmp_path, "--tomosynthesis", "--out", tmp_path / "out")
    stdout, stderr = demo.communicate(timeout=900)
    assert demo.returncode == 0, stderr
    result = json.loads((tmp_path / "out/results/result.json").read_text())
    assert (result["status"], result["decision"]) == ("partial", "suspicious")
    assert [image["image_type"] for image in result["images"]] == ["synthetic_2d"] * 4 + ["tomosynthesis"] * 4
    for image in result["images"][4:]:
        if center_mm := MASS_CENTERS_MM.get((image["laterality"], image["view"])):
            top_finding = image["findings"][0]
            assert np.linalg.norm(np.multiply(top_finding["center"], image["pixel_spacing_mm"]) - center_mm) < 5
            assert top_finding["frame"] == DEMO_FOCAL_INDICES[image["view"]] + 1
            assert f"L-{image['view']} slice {top_finding['frame']}" in stdout
