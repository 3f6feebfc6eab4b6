"""The two mass detectors and their training: first on crops, then also on whole breasts."""

from copy import deepcopy
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn

from algorithms.masses.learned import CONVNEXT, RESNET, STRIDE
from algorithms.models import BUNDLED_MODEL_DIRECTORY, ModelRepository, read_training_image_keys
from algorithms.training.detection import outcomes
from algorithms.training.detection.mass_crops import MassCropSampler, read_mass_examples
from algorithms.training.detection.targets import compute_detection_loss, create_output_layer
from algorithms.training.networks import export, layers, loop
from algorithms.training.run import NotEnoughLabelsError, TrainingRun

CROP_STEPS = {RESNET: 18000, CONVNEXT: 7200}
LEARNING_RATES = {RESNET: 7e-4, CONVNEXT: 3e-4}
OUTCOME_STEPS = 2200
FINE_TUNING_STEPS = 900
OUTCOME_WEIGHT = 0.35
PIXELS_PER_STEP = 16 * 128**2
CROP_SIDES = (128, 128, 128, 160, 160, 192)  # small crops are cheap; large ones prevent reliance on the border
MOSAIC_SIDE = 2  # crops to a side of one input, so that wide kernels see more than padding
MINING_START_FRACTION = 0.15  # of the steps on crops
FREEZE_FRACTION = 0.08
DRIFT_WEIGHTS = (1, 0.1, 5, 5, 5)  # for each channel
FEATURE_CHANNELS = layers.STAGE_CHANNELS[1:3]
HEAD_CHANNELS = 96


class MassNetwork(nn.Module):
    def __init__(self, name: str, *, pretrained: bool = True) -> None:
        super().__init__()
        self.name = name
        create_trunk = layers.create_resnet if name == RESNET else layers.create_convnext
        self.trunk = create_trunk([1, 2], pretrained=pretrained)
        self.pyramid = layers.Pyramid(FEATURE_CHANNELS, HEAD_CHANNELS)
        self.maps = create_output_layer(HEAD_CHANNELS)

    def forward(self, images: Tensor) -> tuple[Tensor]:
        features = self.trunk(images)
        if self.name == CONVNEXT:
            features = list(map(layers.normalise_channels, features, FEATURE_CHANNELS, strict=True))
        return (self.maps(self.pyramid(features)),)

    def freeze_first_stage(self) -> None:
        """Edge filters converge early, and their gradients are the most expensive to compute."""
        for name, module in self.trunk.named_children():
            if name in ("conv1", "bn1", "layer1"):
                module.requires_grad_(False).eval()


def fit_mass_networks(training_run: TrainingRun) -> None:
    for name in CROP_STEPS:
        sampler = MassCropSampler(read_mass_examples(training_run))
        if not (sampler.lesions and sampler.complete_views):
            raise NotEnoughLabelsError("the mass detector needs boxes of masses, on images where every mass is listed")
        network = loop.build_seeded_network(training_run, partial(MassNetwork, name))
        compute_loss = partial(_compute_first_phase_loss, network, sampler)
        steps, learning_rate = CROP_STEPS[name], LEARNING_RATES[name]
        loop.train_network(
            training_run, name, network, compute_loss, steps=steps, learning_rate=learning_rate, weight_decay=0.1
        )
        # The weights of a previous run's second phase would undo the steps on crops.
        train_on_outcomes(replace(training_run, previous_run=None), network, sampler, OUTCOME_STEPS, learning_rate / 3)
        save_network(training_run, network, sampler)


def fine_tune_mass_networks(training_run: TrainingRun) -> None:
    """Adapt the bundled detectors' cancer maps to a site's exams, for which an outcome for each breast is enough."""
    for name, learning_rate in LEARNING_RATES.items():
        sampler = MassCropSampler(read_mass_examples(training_run))
        if not outcomes.match_controls(sampler.examples):
            raise NotEnoughLabelsError("fine-tuning needs breasts with `cancer` 1 and with `cancer` 0, of one source")
        training_run.record_training_images(inherited=read_training_image_keys(BUNDLED_MODEL_DIRECTORY))
        network = loop.build_seeded_network(training_run, partial(MassNetwork, name, pretrained=False)).eval()
        arrays = ModelRepository().load_arrays(name)
        network.load_state_dict({key: torch.from_numpy(values) for key, values in arrays.items()})
        teacher = deepcopy(network).requires_grad_(False)
        train_on_outcomes(training_run, network, sampler, FINE_TUNING_STEPS, learning_rate / 12, teacher)
        save_network(training_run, network, sampler)


def train_on_outcomes(
    training_run: TrainingRun,
    network: MassNetwork,
    sampler: MassCropSampler,
    steps: int,
    learning_rate: float,
    teacher: MassNetwork | None = None,
) -> None:
    """Outcomes say nothing of benign lesions or of sizes. Boxes maintain those maps, and so does `teacher`."""
    if not (matched_cancers := outcomes.match_controls(sampler.examples)):
        return
    network.eval().freeze_first_stage()  # batch statistics of single views would be wrong

    def compute_loss(random: Generator, _progress: float) -> Tensor:
        outcome_loss = outcomes.compute_outcome_loss(random, network, matched_cancers)
        _mine_hard_points(random, network, sampler)
        return _compute_crop_loss(random, network, sampler, teacher) + OUTCOME_WEIGHT * outcome_loss

    name = f"{network.name}-outcomes"
    loop.train_network(training_run, name, network, compute_loss, steps=steps, learning_rate=learning_rate)


def save_network(training_run: TrainingRun, network: MassNetwork, sampler: MassCropSampler) -> None:
    """The graph is for analysis, and the arrays are for fine-tuning."""
    arrays = {key: values.detach().cpu().numpy().astype(np.float16) for key, values in network.named_parameters()}
    arrays |= {key: values.cpu().numpy() for key, values in network.named_buffers()}
    if network.name == CONVNEXT:
        graph = export.export_convnext_graph(network, (1, 1, CROP_SIDES[0], CROP_SIDES[0]))
    else:
        random = np.random.default_rng(training_run.seed)
        examples = [loop.sample_item(random, sampler.examples) for _ in range(export.CALIBRATION_IMAGE_COUNT)]
        graph = export.export_resnet_graph(network, [example.pixels for example in examples])
    upstream = training_run.select_methods().get_names("breast")
    training_run.save_model(network.name, upstream=upstream, graph=graph, arrays=arrays)


def _compute_first_phase_loss(
    network: MassNetwork, sampler: MassCropSampler, random: Generator, progress: float
) -> Tensor:
    if progress >= MINING_START_FRACTION:
        _mine_hard_points(random, network.eval(), sampler)
    network.train()
    if progress >= FREEZE_FRACTION:
        network.freeze_first_stage()
    return _compute_crop_loss(random, network, sampler)


def _mine_hard_points(random: Generator, network: MassNetwork, sampler: MassCropSampler) -> None:
    """Update the hard points of one view."""
    with torch.no_grad():
        example = loop.sample_item(random, sampler.complete_views + sampler.unlocated_cancers)
        outcomes.infer_cancer_map(random, network, example)


def _compute_crop_loss(
    random: Generator, network: MassNetwork, sampler: MassCropSampler, teacher: MassNetwork | None = None
) -> Tensor:
    side = loop.sample_item(random, CROP_SIDES)
    crops = sampler.draw_crops(random, side, MOSAIC_SIDE**2 * round(PIXELS_PER_STEP / (MOSAIC_SIDE * side) ** 2))
    pixels, *targets = map(loop.to_tensor, zip(*crops, strict=True))
    maps = infer_mosaic_maps(network, pixels)
    loss = compute_detection_loss(maps, *targets) if sampler.lesions else maps.new_zeros(())
    if teacher:
        drift = ((maps - infer_mosaic_maps(teacher, pixels)) ** 2).mean((0, 2, 3))
        loss = loss + drift @ maps.new_tensor(DRIFT_WEIGHTS)
    return loss


def infer_mosaic_maps(network: nn.Module, crops: Tensor) -> Tensor:
    """Return the maps of each crop, from inputs of MOSAIC_SIDE x MOSAIC_SIDE crops."""
    side, count = crops.shape[-1], MOSAIC_SIDE
    mosaics = crops.reshape(-1, count, count, side, side).transpose(2, 3).reshape(-1, 1, count * side, count * side)
    (maps,) = loop.run_network(network, mosaics)
    tiles = maps.reshape(len(maps), -1, count, side // STRIDE, count, side // STRIDE)
    return tiles.permute(0, 2, 4, 1, 3, 5).flatten(0, 2)
