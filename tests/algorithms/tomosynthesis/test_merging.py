import numpy as np
import pytest

from algorithms.tomosynthesis.merging import MAX_BLOCK_COUNT, list_slabs, merge_detections, split_into_blocks
from algorithms.view import LesionCandidate

DEPTHS_MM = np.arange(60.0)
BLOCKS = split_into_blocks(DEPTHS_MM)


def merge_scores(scores_by_slab, *focal_indices):
    """Merge candidates at one position, whose sharpness peaks at `focal_indices`."""
    detections = [
        [LesionCandidate(None, "mass", (30, 40), (12, 12), scores_by_slab[index])] if index in scores_by_slab else []
        for index in range(len(BLOCKS) + 1)
    ]
    return merge_detections(
        detections, "mass", BLOCKS, lambda *_: -0.2 * abs(DEPTHS_MM[:, None] - focal_indices).min(axis=1)
    )


@pytest.mark.parametrize("seed", range(20))
def test_every_slice_is_in_exactly_two_slabs(seed):
    rng = np.random.default_rng(seed)
    depths_mm = np.arange(rng.integers(2, 200)) * rng.choice([0.5, 1, 3, 10])
    slabs = list_slabs(split_into_blocks(depths_mm))
    assert len(slabs) <= MAX_BLOCK_COUNT + 1
    assert np.bincount([index for slab in slabs for index in slab]).tolist() == [2] * len(depths_mm)


def test_candidate_that_does_not_persist_scores_below_a_weaker_one_that_does():
    (isolated,), (persistent,) = merge_scores({3: 0.9}, 20), merge_scores({2: 0.7, 3: 0.7}, 20)
    assert isolated.candidate.score == pytest.approx(0.622, abs=0.001)
    assert persistent.candidate.score == pytest.approx(0.7)


def test_out_of_plane_blur_with_a_higher_score_is_merged_into_the_focal_plane():
    (lesion,) = merge_scores({1: 0.6, 2: 0.6, 5: 0.8, 6: 0.8}, 14)
    assert (lesion.slice_index, lesion.get_index_range(DEPTHS_MM)) == (14, range(11, 18))


@pytest.mark.parametrize(("middle_score", "expected_indices"), [(0.7, [12]), (0.2, [12, 47])])
def test_second_focal_plane_is_a_finding_only_if_the_score_drops_between(middle_score, expected_indices):
    scores = {1: 0.9, 2: 0.9, 3: middle_score, 4: middle_score, 5: 0.6, 6: 0.6}
    assert [lesion.slice_index for lesion in merge_scores(scores, 12, 47)] == expected_indices


def test_cancer_score_persists_when_the_next_slab_gives_it_to_the_other_kind():
    mass, cluster = (
        LesionCandidate(None, kind, (30, 40), (12, 12), 0.9, 0.8) for kind in ("mass", "calcification_cluster")
    )
    detections = [[mass], [cluster], *[[]] * (len(BLOCKS) - 1)]
    (lesion,) = merge_detections(detections, "mass", BLOCKS, lambda *_: -0.2 * DEPTHS_MM)
    assert lesion.candidate.cancer_score == pytest.approx(0.8)
