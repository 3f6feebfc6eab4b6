"""The loss of a mass detector on whole breasts, of which only the outcome need be known."""

from collections import defaultdict

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn import functional

from algorithms.labelled import group_by_breast
from algorithms.masses.learned import BACKGROUND_VALUE, INPUT_MULTIPLE, STRIDE
from algorithms.peaks import CANCER
from algorithms.training.detection.examples import Example
from algorithms.training.detection.mass_crops import jitter_appearance
from algorithms.training.networks import augment, loop

type Breast = list[Example]
type MatchedCancer = tuple[Breast, list[Breast]]  # with the normal breasts to compare it with

MAX_VIEW_PIXELS = 200_000  # a larger view is downscaled
MIN_DEVICE_CONTROL_COUNT = 10
POOLED_CELL_COUNT = 4  # about the area of a small lesion
LOGIT_OFFSET = 1.0  # half of the sampled breasts have cancer, but far fewer of the peaks are one


def match_controls(examples: list[Example]) -> list[MatchedCancer]:
    """Match each breast with cancer to the normal breasts of its source and, where it has enough, its pixel size.

    Cancer is more frequent on some devices than on others, and the pixel size identifies the device.
    """
    examples_by_file = {example.case.file: example for example in examples}
    controls: dict[tuple[str, float | None], list[Breast]] = defaultdict(list)
    cancers = []
    for cases in group_by_breast(example.case for example in examples):
        breast = list({case.projection: examples_by_file[case.file] for case in cases}.values())
        device_key, source_key = (cases[0].source, round(breast[0].native_pixel_mm, 2)), (cases[0].source, None)
        if cases[0].cancer:
            cancers.append((breast, controls[device_key], controls[source_key]))
        elif cases[0].cancer is False and not any(view.regions for view in breast):
            controls[device_key].append(breast)
            controls[source_key].append(breast)
    return [
        (breast, of_device if len(of_device) >= MIN_DEVICE_CONTROL_COUNT else of_source)
        for breast, of_device, of_source in cancers
        if of_source
    ]


def compute_outcome_loss(random: Generator, network: nn.Module, matched_cancers: list[MatchedCancer]) -> Tensor:
    """Sample a breast with cancer and a control, whose strongest peaks must tell them apart."""
    cancer, controls = loop.sample_item(random, matched_cancers)
    cancer_logit = _infer_breast_logit(random, network, cancer)
    control_logit = _infer_breast_logit(random, network, loop.sample_item(random, controls))
    return functional.softplus(-cancer_logit) + functional.softplus(control_logit)


def infer_cancer_map(random: Generator, network: nn.Module, example: Example) -> Tensor:
    """Run the network on an augmented whole view, and record its peaks in `example.hard_points`."""
    pixels = example.pixels
    size = np.array(pixels.shape[::-1])
    scale = augment.sample_log_uniform(random, 1.2) * min(1, (MAX_VIEW_PIXELS / size.prod()) ** 0.5)
    canvas_size = np.ceil(size * scale / (2 * INPUT_MULTIPLE)) * 2 * INPUT_MULTIPLE  # few shapes, so kernels are reused
    affine = augment.sample_affine(random, size / 2, random.uniform(-STRIDE, STRIDE, 2), scale=scale, degrees=8)
    quarter_turn_count = random.choice(4, p=(0.35, 0.15, 0.35, 0.15))
    affine = np.linalg.matrix_power([[0, 1], [-1, 0]], quarter_turn_count) @ affine
    width, height = np.roll(canvas_size, quarter_turn_count).astype(int)
    affine[:, 2] += width / 2, height / 2
    view = jitter_appearance(random, augment.warp_image(pixels, affine, (height, width), BACKGROUND_VALUE))
    maps = loop.run_network(network, loop.to_tensor([view[None]]))[0][0]
    example.record_hard_points(maps.detach().cpu().numpy(), STRIDE, affine)
    return maps[CANCER]


def _infer_breast_logit(random: Generator, network: nn.Module, breast: Breast) -> Tensor:
    cancer_maps = (infer_cancer_map(random, network, view) for view in breast)
    view_logits = torch.stack([cells.flatten().topk(POOLED_CELL_COUNT).values.mean() for cells in cancer_maps])
    return (view_logits.mean() + view_logits.max()) / 2 + LOGIT_OFFSET
