from dataclasses import replace

import pytest
from scipy.special import expit, logit

from algorithms.diagnosis.learned import SCORE_FEATURES
from algorithms.models.manifest import SCORE_WEIGHTS_MODEL
from algorithms.view import LesionCandidate
from tests.support.breast_phantom import Phantom


@pytest.mark.parametrize("kind", SCORE_FEATURES)
def test_a_detected_lesions_log_odds_follow_the_stored_weights(kind):
    view = Phantom((0.2, 0.2)).to_view("default")
    weights = view.models.get_settings(SCORE_WEIGHTS_MODEL)[kind]
    lesion = LesionCandidate(view, kind, (30, 50), (12, 12), 0.5, cancer_score=0.5)
    changes = {
        "cancer": {"cancer_score": expit(1)},
        "lesion": {"score": expit(1)},
        "background": {"background_logit": 1},
    }

    differences = {
        name: logit(replace(lesion, **change).malignancy) - logit(lesion.malignancy) for name, change in changes.items()
    }

    assert weights.keys() == {*SCORE_FEATURES[kind], "intercept"}
    assert differences == pytest.approx({name: weights.get(name, 0) for name in changes})
    assert differences["cancer"] > 0.5
