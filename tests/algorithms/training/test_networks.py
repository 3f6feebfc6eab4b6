from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
import torch

from algorithms.masses.learned import CONVNEXT, RESNET
from algorithms.models import TRAINING_IMAGES_RECORD, ModelError, ModelRepository
from algorithms.pipeline import Pipeline
from algorithms.training import operating_point, score_weights
from algorithms.training.detection import masses
from algorithms.training.networks import export, loop
from algorithms.training.networks.calcifications import CalcificationNetwork
from algorithms.training.run import NotEnoughLabelsError, TrainingRun
from algorithms.training.tasks import NETWORK_TASKS, TRAINING_TASKS, run_training_tasks, train_on_all_patients
from node.datasets import read_cases
from tests.support.requirements import require_test_data

NETWORKS = sorted(NETWORK_TASKS)


def create_empty_run(directory):
    return TrainingRun([], [], directory / "out", directory / "work")


def train_linear_model(training_run, stop_at=None, slope=3):
    network = loop.build_seeded_network(training_run, lambda: torch.nn.Linear(1, 1))
    weight_history = []

    def compute_loss(random, progress):
        if progress == stop_at:
            raise KeyboardInterrupt
        weight_history.append(network.weight.item())
        x = loop.to_tensor(random.normal(size=(8, 1)))
        return ((network(x) - slope * x) ** 2).mean()

    trained = loop.train_network(
        training_run, "line", network, compute_loss, steps=200, learning_rate=0.2, weight_decay=0
    )
    return trained.weight.item(), weight_history


def test_an_interrupted_run_resumes_and_ends_with_the_same_weights(tmp_path, monkeypatch):
    slope, weight_history = train_linear_model(create_empty_run(tmp_path / "straight"))
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", -1)
    with pytest.raises(KeyboardInterrupt):
        train_linear_model(create_empty_run(tmp_path / "broken"), stop_at=0.75)

    assert train_linear_model(create_empty_run(tmp_path / "broken")) == (slope, weight_history[150:])
    assert slope == pytest.approx(3, abs=0.01)


def test_a_run_on_all_patients_repeats_the_last_steps_from_where_the_first_ended(tmp_path):
    first = create_empty_run(tmp_path)
    slope, _ = train_linear_model(first)

    continued_slope, weight_history = train_linear_model(first.create_all_patients_run(tmp_path / "all"), slope=3.2)

    assert len(weight_history) == 60
    assert weight_history[0] == pytest.approx(slope, abs=0.01)
    assert abs(continued_slope - 3.2) < abs(continued_slope - slope)
    assert train_linear_model(first) == (slope, [])


def test_a_run_on_all_patients_does_not_mix_with_other_models(tmp_path):
    other = create_empty_run(tmp_path / "other")
    other.save_model("anatomy", upstream={}, graph=b"")
    before = ModelRepository(other.output_directory).digest

    with pytest.raises(ModelError, match="holds another run's model anatomy"):
        train_on_all_patients({}, create_empty_run(tmp_path), other.output_directory, print)

    assert ModelRepository(other.output_directory).digest == before


def test_an_image_is_a_training_image_while_any_model_trained_on_it_is_in_use(tmp_path):
    bundled_training_uid = next(case.uid for case in read_cases(require_test_data("corpus")) if case.fold == 1)
    training_run = create_empty_run(tmp_path)
    training_run.record_training_images()
    *other_names, last = (
        name for name, record in ModelRepository().records.items() if record["files"] and name != TRAINING_IMAGES_RECORD
    )

    for name in other_names:
        training_run.save_model(name, upstream={}, graph=b"")
    assert ModelRepository(training_run.output_directory).is_training_image(bundled_training_uid)

    training_run.save_model(last, upstream={}, graph=b"")
    assert not ModelRepository(training_run.output_directory).is_training_image(bundled_training_uid)


def test_training_patients_of_the_bundled_models_are_excluded_from_thresholds(tmp_path):
    training_cases = [
        case for case in read_cases(require_test_data("corpus")) if case.source == "rsna" and case.fold == 1
    ]
    with pytest.raises(NotEnoughLabelsError, match="not 0; models in use were fitted on 127 of the held-out patients"):
        operating_point.fit_operating_point(TrainingRun([], training_cases, tmp_path / "out", tmp_path / "work"))


def test_the_exported_graph_matches_the_network(tmp_path):
    training_run = create_empty_run(tmp_path)
    network = loop.build_seeded_network(training_run, CalcificationNetwork).eval()
    patches = np.random.default_rng(0).normal(0, 20, (7, 1, 25, 25))

    training_run.save_model("tried", upstream={}, graph=export.export_float_graph(network, (1, 1, 25, 25)))

    expected = network(loop.to_tensor(patches))[0].detach().cpu().numpy()
    assert np.ptp(expected) > 0.01
    assert ModelRepository(training_run.output_directory).run_graph("tried", patches)[0] == pytest.approx(
        expected, abs=5e-4
    )


def test_the_crops_of_a_mosaic_get_their_own_output_maps():
    crops = torch.randn(8, 16, 16)
    maps = masses.infer_mosaic_maps(lambda images: (torch.cat([images, -images], dim=1)[..., ::8, ::8],), crops)
    assert torch.equal(maps, torch.stack([crops, -crops], dim=1)[..., ::8, ::8])


def test_the_integer_graph_of_a_convnext_stays_close_to_the_network(tmp_path):
    training_run = create_empty_run(tmp_path)
    network = loop.build_seeded_network(training_run, lambda: masses.MassNetwork(CONVNEXT, pretrained=False)).eval()
    network.load_state_dict(
        {name: torch.from_numpy(values) for name, values in ModelRepository().load_arrays(CONVNEXT).items()}
    )
    image = np.random.default_rng(0).normal(0, 0.3, (1, 1, 96, 128))
    image[..., 40:64, 48:72] += 2

    expected = network(loop.to_tensor(image))[0].detach().cpu().numpy()

    assert np.ptp(expected[0, 0]) > 2
    errors = np.abs(ModelRepository().run_graph(CONVNEXT, image)[0] - expected)
    # With every layer in integers, these are 0.08 and 0.4, and masses are lost.
    assert errors.mean() < 0.03 and errors.max() < 0.25


@pytest.mark.slow
def test_every_network_trains_on_real_images_and_then_analyses_one(tmp_path):
    groups = defaultdict(list)
    for case in read_cases(require_test_data("corpus")):
        kinds = frozenset((label.kind, label.outline is None) for label in case.labels)
        if len(kinds) <= 2 and case.source != "cesm":
            groups[case.source, case.cancer, case.has_calcifications is False, kinds].append(case)
    cases = [group[0] for group in groups.values()]
    training_run = TrainingRun(cases, cases, tmp_path / "models", tmp_path / "work", step_multiplier=0.0005)
    digital = next(case for case in cases if case.source == "inbreast")

    # An untrained anatomy network finds no breast, so it goes last here.
    names = [*sorted(set(NETWORKS) - {"anatomy"}), "anatomy"]
    run_training_tasks({name: TRAINING_TASKS[name] for name in names}, training_run, print)

    assert {path.stem for path in training_run.output_directory.glob("*.onnx")} == {*NETWORKS, RESNET, CONVNEXT} - {
        "masses"
    }
    pipeline = Pipeline(["breast=otsu"], training_run.output_directory)
    assessment = pipeline.assess([digital.load()])
    assert not assessment.views[0].failures and not assessment.breasts[0].failures
    assert pipeline.provenance.fingerprint != Pipeline(["breast=otsu"]).provenance.fingerprint
    assert pipeline.models.is_training_image(digital.uid) and not pipeline.models.is_training_image("1.2.3")


@pytest.mark.parametrize("name", [*NETWORKS, "score-weights", "thresholds"])
def test_a_task_without_labels_names_what_it_needs(tmp_path, name):
    with pytest.raises(NotEnoughLabelsError, match="need"):
        run_training_tasks({name: TRAINING_TASKS[name]}, create_empty_run(tmp_path), print)


@pytest.mark.slow
def test_the_score_weights_are_fitted_on_real_candidates_and_then_used(tmp_path, monkeypatch):
    monkeypatch.setattr(score_weights, "MIN_CLASS_SIZE", 2)
    cases = [
        replace(case, uid=f"1.2.{index}", patient=f"new-{case.patient}")
        for index, case in enumerate(read_cases(require_test_data("corpus")))
        if case.source == "inbreast" and case.get_labels("cancer")
    ]
    training_run = TrainingRun([], cases[:6], tmp_path / "models", tmp_path / "work")

    score_weights.fit_score_weights(training_run)

    site, bundled = (Pipeline(models=directory) for directory in (training_run.output_directory, None))
    assert site.assess([cases[0].load()]).score != pytest.approx(bundled.assess([cases[0].load()]).score, abs=1e-6)
    assert not site.operating_point.is_fitted
