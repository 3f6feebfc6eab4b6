"""Max-ordinal learning (Domingues 2015, chapter 7): an image's class is the highest of its findings' classes.

Each kind of finding has a model, and no label says which finding gave an image its class.
"""

from collections.abc import Sequence
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from algorithms.statistics import Floats


class MaxOrdinal(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """A row holds `widths[k]` features for each kind k in turn; they are NaN where the image lacks that kind."""

    def __init__(
        self,
        estimator: Any,
        selector: Any,
        widths: Sequence[int],
        *,
        strategy: Literal["mol-la", "mol-cd"] = "mol-cd",
        rounds: int = 10,  # neither strategy need converge
        random_state: int = 0,
    ) -> None:
        self.estimator = estimator
        self.selector = selector
        self.widths = widths
        self.strategy = strategy
        self.rounds = rounds
        self.random_state = random_state

    def fit(self, X: Floats, y: NDArray[np.integer]) -> Self:
        self.classes_ = np.unique(y)
        kinds = self._split_by_kind(X)
        self.models_ = [
            make_pipeline(StandardScaler(), clone(self.selector), clone(self.estimator)).fit(features, y[is_present])
            for features, is_present in kinds
        ]
        random = np.random.default_rng(self.random_state)
        for _ in range(self.rounds):
            previous_classes = self._predict_by_kind(X)
            tie_breakers = random.random(previous_classes.shape) / 2
            assigned_kinds = (previous_classes + tie_breakers).argmax(axis=0)
            for kind, (model, (features, is_present)) in enumerate(zip(self.models_, kinds, strict=True)):
                selected = model[:-1].transform(features)
                if self.strategy == "mol-cd":
                    other_classes = np.delete(self._predict_by_kind(X), kind, axis=0)
                    model[-1].fit(selected, y[is_present], floor=other_classes.max(axis=0, initial=-np.inf)[is_present])
                elif (is_assigned := assigned_kinds[is_present] == kind).any():
                    model[-1].fit(selected[is_assigned], y[is_present][is_assigned])
            if np.array_equal(previous_classes, self._predict_by_kind(X)):
                break
        return self

    def predict(self, X: Floats) -> NDArray[np.integer]:
        return np.asarray(self._predict_by_kind(X).max(axis=0, initial=self.classes_[0]), self.classes_.dtype)

    def _split_by_kind(self, X: Floats) -> list[tuple[Floats, NDArray[np.bool_]]]:
        """Return, for each kind, the features of the images that have it, and the mask of those images."""
        blocks = np.split(X, np.cumsum(self.widths)[:-1], axis=1)
        return [(block[is_present], is_present) for block in blocks for is_present in [~np.isnan(block[:, 0])]]

    def _predict_by_kind(self, X: Floats) -> Floats:
        classes = np.full((len(self.widths), len(X)), -np.inf)
        for row, model, (features, is_present) in zip(classes, self.models_, self._split_by_kind(X), strict=True):
            if is_present.any():
                row[is_present] = model.predict(features)
        return classes
