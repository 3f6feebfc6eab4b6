"""The cluster detector and its training."""

import math
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn import functional

from algorithms.calcifications.learned_clusters import MAX_NATIVE_PIXEL_MM, MIN_TISSUE_VALUE, MODEL, STRIDE, infer_maps
from algorithms.models import ModelRepository
from algorithms.peaks import CANCER
from algorithms.training.detection.cluster_crops import ClusterCropSampler, is_informative, read_cluster_examples
from algorithms.training.detection.examples import REGION_KINDS
from algorithms.training.detection.targets import compute_detection_loss, create_output_layer
from algorithms.training.networks import export, loop
from algorithms.training.networks.layers import STAGE_CHANNELS, create_conv_block, create_resnet
from algorithms.training.run import NotEnoughLabelsError, TrainingRun
from algorithms.view import CannotAnalyseError

HEAD_CHANNELS = 96
STEPS = 2800
LEARNING_RATE = 1.2e-3
MINING_START_FRACTION = 0.6  # of the steps
FALSE_POSITIVE_RATE = 0.1


class ClusterNetwork(nn.Module):
    """Two stages of ResNet-18 on the fine detail, in units of its local noise."""

    def __init__(self) -> None:
        super().__init__()
        self.trunk = create_resnet([1])
        self.head = nn.Sequential(
            create_conv_block(STAGE_CHANNELS[1], HEAD_CHANNELS, stride=2),
            create_conv_block(HEAD_CHANNELS, HEAD_CHANNELS),
            create_output_layer(HEAD_CHANNELS),
        )

    def forward(self, images: Tensor) -> tuple[Tensor]:
        mask = (images > 0).float()
        detail = (images - _compute_local_mean(images, mask, 2, 5)) * mask
        scaled = detail / (4 * _compute_local_mean(detail.abs(), mask, STRIDE, 7) + 2e-3)
        return (self.head(self.trunk(4 * torch.tanh(scaled / 3))[0]),)


def _compute_local_mean(images: Tensor, mask: Tensor, factor: int, size: int) -> Tensor:
    """Average the tissue over `size` blocks of `factor` pixels. `images` must be 0 outside `mask`."""
    sums = functional.avg_pool2d(functional.avg_pool2d(torch.cat([images, mask], 1), factor), size, 1, size // 2)
    sums = functional.interpolate(sums, scale_factor=float(factor), mode="bilinear")
    return sums[:, :1] / (sums[:, 1:] + 1e-4)


def fit_cluster_network(training_run: TrainingRun) -> None:
    sampler = ClusterCropSampler(read_cluster_examples(training_run))
    if not sampler.cluster_views:
        raise NotEnoughLabelsError("the cluster detector needs boxes of clusters, on views that list every cluster")
    network = loop.build_seeded_network(training_run, ClusterNetwork)
    compute_loss = partial(compute_step_loss, network, sampler)
    loop.train_network(training_run, MODEL, network, compute_loss, steps=STEPS, learning_rate=LEARNING_RATE)
    save_network(training_run, network, sampler)


def compute_step_loss(
    network: ClusterNetwork, sampler: ClusterCropSampler, random: Generator, progress: float
) -> Tensor:
    if progress >= MINING_START_FRACTION:
        (example,) = loop.sample_across_groups(random, sampler.views, 1)
        example.record_hard_points(loop.infer_outputs(network, example.pixels[None, None])[0][0], STRIDE, np.eye(2, 3))
    images, *targets = map(loop.to_tensor, zip(*sampler.draw_crops(random), strict=True))
    (maps,) = loop.run_network(network.train(), _augment_intensity(random, images))
    return compute_detection_loss(maps, *targets)


def save_network(training_run: TrainingRun, network: ClusterNetwork, sampler: ClusterCropSampler) -> None:
    random = np.random.default_rng(training_run.seed)
    examples = loop.sample_across_groups(random, sampler.cluster_views, export.CALIBRATION_IMAGE_COUNT)
    graph = export.export_resnet_graph(network, [example.pixels for example in examples])
    upstream = training_run.select_methods().get_names("breast")
    training_run.save_model(MODEL, upstream=upstream, graph=graph)  # the offsets are fitted on the saved graph
    training_run.save_model(MODEL, upstream=upstream, graph=graph, settings=_fit_logit_offsets(training_run))


def _fit_logit_offsets(training_run: TrainingRun) -> dict[str, Any]:
    """Return the shifts of both logits at which FALSE_POSITIVE_RATE of normal views reach a score of 0.5."""
    if training_run.previous_run:
        return ModelRepository(training_run.previous_run.output_directory).get_settings(MODEL)
    load_view, max_logits = training_run.create_view_loader(), []
    cases = [case for case in training_run.held_out if is_informative(case) and not case.get_labels(*REGION_KINDS)]
    for case in training_run.progress(cases, "Scoring views without lesions"):
        with suppress(CannotAnalyseError):
            max_logits.append(infer_maps(load_view(case))[1][: CANCER + 1].max((1, 2)))
    if not max_logits:
        raise NotEnoughLabelsError(
            f"the cluster detector needs held-out views without lesions, with pixels of up to {MAX_NATIVE_PIXEL_MM} mm"
        )
    offsets = np.quantile(np.array(max_logits, np.float64), 1 - FALSE_POSITIVE_RATE, axis=0)
    return {"logit_offsets": offsets.round(3).tolist()}


def _augment_intensity(random: Generator, images: Tensor) -> Tensor:
    """Vary what differs between vendors: tone curve, sharpness, local contrast and noise."""
    mask = (images > 0).float()

    def sample_factor(low: float, high: float, probability: float = 1.0) -> Tensor:
        factors = random.uniform(low, high, len(images)) * (random.random(len(images)) < probability)
        return loop.to_tensor(factors).view(-1, 1, 1, 1)

    images = images.clamp(1e-4, 1) ** sample_factor(-0.55, 0.55).exp()
    images = (images + sample_factor(-0.1, 0.1) * torch.sin(2 * math.pi * images)) * mask
    for factor, low, high in ((2, -0.8, 0.9), (STRIDE, -0.25, 0.7)):
        detail = images - _compute_local_mean(images, mask, factor, 1)
        images = (images + sample_factor(low, high, 0.5) * detail) * mask
    noise = loop.to_tensor(random.standard_normal(images.shape)) * detail.mul(mask).std((2, 3), keepdim=True)
    return (images + sample_factor(0, 0.2, 0.4) * noise).clamp(MIN_TISSUE_VALUE, 1.3) * mask
