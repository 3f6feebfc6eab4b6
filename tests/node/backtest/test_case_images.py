from algorithms.volume import Slice, SliceRange
from node.backtest import case_images
from node.store.tables.exams import revisions
from tests.support import factories
from tests.support.screening import ScreeningProgramme


def test_stored_volume_has_the_findings_of_all_its_files(tmp_path):
    slices = tuple(Slice(number, f"2.25.{number}", None, depth_mm=number) for number in (1, 2, 3))
    mass = factories.create_mass(malignancy=0.75, slices=SliceRange(slices[2], slices[1:]))
    view = factories.create_view(findings=[mass], uid=slices[0].uid, image_type="tomosynthesis", slices=slices)
    site = ScreeningProgramme(tmp_path, "assist", calibrated=False)
    exam_id = site.create_exam_with_result("A1", assessment=factories.create_assessment([view]), with_previews=True)
    (case_view,) = case_images._load_stored_views(site.config, exam_id, site.select_rows(revisions)[0].folder)
    assert [malignancy for malignancy, _ in case_view.findings] == [0.75]
