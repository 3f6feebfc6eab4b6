"""Grouping of single calcifications into clusters."""

import numpy as np

from algorithms.findings import CalcificationArray
from algorithms.geometry import compute_bounding_box
from algorithms.view import CLUSTERING_STAGE, LesionCandidate, ViewContext


def find_clusters(view: ViewContext) -> list[LesionCandidate]:
    """Group the view's calcifications. A cluster's score rises with their number and their scores."""
    clusters = []
    for members in view.methods[CLUSTERING_STAGE](view.calcifications[view.calcifications[:, 2] >= 0.5]):
        center_mm, (width_mm, height_mm) = compute_bounding_box(members[:, :2])
        score = float(1 - np.exp(-np.sum(members[:, 2] ** 2) / 6))
        extent_mm = (width_mm + 1, height_mm + 1)
        clusters.append(
            LesionCandidate(view, "calcification_cluster", center_mm, extent_mm, score, calcifications=members)
        )
    return clusters


def cluster_densest_first(
    spots: CalcificationArray, *, link_mm: float = 5.0, min_count: int = 3
) -> list[CalcificationArray]:
    """Take the densest neighbourhood as a cluster, remove it, and repeat (genetic-selection paper, 3.3).

    A cluster absorbs the neighbourhood of every member with `min_count` neighbours, so that one wider than `link_mm`
    stays one finding. Its members keep their order.
    """
    adjacency = np.linalg.norm(spots[:, None, :2] - spots[None, :, :2], axis=2) <= link_mm
    clusters = []
    while (neighbour_counts := adjacency.sum(axis=1)).max(initial=0) >= min_count:
        members = adjacency[neighbour_counts.argmax()]
        while (expanded := adjacency[members & (neighbour_counts >= min_count)].any(axis=0)).sum() > members.sum():
            members = expanded
        clusters.append(spots[members])
        spots, adjacency = spots[~members], adjacency[~members][:, ~members]
    return clusters
