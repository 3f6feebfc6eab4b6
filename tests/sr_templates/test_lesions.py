"""Lesion numbers in an exam with volumes beside its 2D views."""

from dataclasses import replace

import pytest

from algorithms.findings import FindingPair
from algorithms.report import build_report
from algorithms.volume import Slice, SliceRange
from sr_templates.lesions import group_lesions
from sr_templates.report_text import describe_lesion
from tests.support import factories
from tests.support.factories import create_cluster, create_mass, create_view
from tests.support.rendered_objects import find_items, render_datasets

SLICES = tuple(Slice(number, "2.25.9", number, number) for number in (1, 2))
FIRST_SLICE, SECOND_SLICE = (SliceRange(member, (member,)) for member in SLICES)


def create_views(projection, planar_findings, volume_findings, *, is_aligned=True):
    planar = create_view("L", projection, planar_findings)
    options = {"uid": f"{planar.uid}.1", "slices": SLICES, "companion_uid": planar.uid if is_aligned else None}
    return [planar, create_view("L", projection, volume_findings, **options)]


def list_lesions(views, pairs=()):
    assessment = factories.create_assessment(views, pairs={"L": [FindingPair(*pair, None, "middle") for pair in pairs]})
    return group_lesions(build_report(assessment, factories.OPERATING_POINT))


@pytest.mark.parametrize(
    ("finding", "is_aligned", "expected_numbers"),
    [
        (create_mass((33, 52), slices=FIRST_SLICE), True, [1]),
        (create_mass((30, 60), slices=FIRST_SLICE), True, [1, 2]),
        (create_cluster((30, 50), slices=FIRST_SLICE), True, [1, 2]),
        (create_mass(slices=FIRST_SLICE), False, [1, 2]),
    ],
    ids=["same lesion", "other position", "other kind", "other compression"],
)
def test_volume_and_2d_view_share_the_number_of_the_same_lesion(finding, is_aligned, expected_numbers):
    lesions = list_lesions(create_views("CC", [create_mass()], [finding], is_aligned=is_aligned))
    assert [lesion.number for lesion in lesions] == expected_numbers


def test_cad_sr_cites_the_frame_of_an_unmarked_finding_of_a_shown_lesion():
    views = create_views("CC", [create_mass()], [create_mass(malignancy=0.01, slices=SECOND_SLICE)])
    views[1] = replace(views[1], uid=SLICES[0].uid)
    (document,) = render_datasets(build_report(factories.create_assessment(views), factories.OPERATING_POINT), "cad_sr")
    (feature,) = find_items(document, "111015")
    library = [entry.ReferencedSOPSequence[0] for entry in document.ContentSequence[1].ContentSequence]
    numbers = [item.ContentSequence[0].ReferencedContentItemIdentifier[2] for item in find_items(feature, "111041")]
    assert [library[number - 1].get("ReferencedFrameNumber") for number in numbers] == [None, 2]


@pytest.mark.parametrize(("volume_malignancy", "expected_counts"), [(0.8, [2, 2]), (0.01, [2])])
def test_cad_sr_has_a_composite_for_the_2d_views_and_one_for_marked_volumes(volume_malignancy, expected_counts):
    pair, views = (create_mass(), create_mass()), []
    for projection, finding in zip(("CC", "MLO"), pair, strict=True):
        volume_finding = create_mass(malignancy=volume_malignancy, slices=FIRST_SLICE)
        views += create_views(projection, [finding], [volume_finding])
    views[-1] = replace(views[-1], uid=SLICES[0].uid)
    assessment = factories.create_assessment(views, pairs={"L": [FindingPair(*pair, None, "middle")]})
    (document,) = render_datasets(build_report(assessment, factories.OPERATING_POINT), "cad_sr")
    features = find_items(document, "111015")
    assert [len(find_items(feature, "111059")) for feature in features] == expected_counts
    assert {item.TextValue for feature in features for item in find_items(feature, "112039")} == {"Lesion 1"}


def test_lesions_at_two_depths_keep_separate_numbers():
    findings = [create_mass(slices=FIRST_SLICE, malignancy=0.7), create_mass(slices=SECOND_SLICE)]
    lesions = list_lesions(create_views("CC", [create_mass()], findings))
    assert [describe_lesion(lesion).split("; ")[1] for lesion in lesions] == ["L-CC and L-CC slice 2", "L-CC slice 1"]


@pytest.mark.parametrize(("center_mm", "expected_counts"), [((30, 50), [4]), ((30, 80), [3, 1])])
def test_pairs_join_only_if_they_agree_in_both_projections(center_mm, expected_counts):
    cc, mlo, volume_cc = create_mass(), create_mass(), create_mass(slices=FIRST_SLICE)
    volume_mlo = create_mass(center_mm, malignancy=0.7, slices=FIRST_SLICE)
    views = [*create_views("CC", [cc], [volume_cc]), *create_views("MLO", [mlo], [volume_mlo])]
    lesions = list_lesions(views, [(volume_cc, volume_mlo), (cc, mlo)])
    assert [len(lesion.occurrences) for lesion in lesions] == expected_counts
    assert lesions[0].pair.mlo is mlo
