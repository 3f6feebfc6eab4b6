"""One seeded, resumable training loop for every network."""

import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from algorithms.training.run import TrainingRun

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
CHECKPOINT_SECONDS = 60
WARM_UP_FRACTION = 0.03  # of the steps
EMA_WINDOW_FRACTION = 0.05
REPEATED_STEP_FRACTION = 0.3


def build_seeded_network[Network: nn.Module](training_run: TrainingRun, build: Callable[[], Network]) -> Network:
    torch.manual_seed(training_run.seed)
    network = build().to(DEVICE)
    network.to(memory_format=torch.channels_last)
    return network


def to_tensor(arrays: Iterable[Any]) -> Tensor:
    return torch.from_numpy(np.stack(list(arrays)).astype(np.float32, copy=False)).to(DEVICE)


def run_network(network: nn.Module, images: Tensor, *other_inputs: Tensor) -> list[Tensor]:
    """Return the network's outputs in float32, computed in bfloat16 where the hardware has it."""
    has_bfloat16 = torch.cuda.is_bf16_supported() if DEVICE.type == "cuda" else torch.cpu._is_avx512_bf16_supported()
    with torch.autocast(DEVICE.type, torch.bfloat16, enabled=has_bfloat16):
        outputs = network(images.contiguous(memory_format=torch.channels_last), *other_inputs)
    return [output.float() for output in outputs]


def infer_outputs(network: nn.Module, *batches: NDArray[Any]) -> list[NDArray[np.float32]]:
    with torch.no_grad():
        return [output.cpu().numpy() for output in run_network(network.eval(), *map(to_tensor, batches))]


def train_network[Network: nn.Module](
    training_run: TrainingRun,
    name: str,
    network: Network,
    compute_loss: Callable[[np.random.Generator, float], Tensor],
    *,
    steps: int,
    learning_rate: float,
    weight_decay: float = 0.05,
) -> Network:
    """Minimise `compute_loss(random, progress)` by AdamW on a cosine schedule, and return the averaged weights.

    `progress` is the fraction of the steps that are done. After a run on fewer patients, training starts from its
    weights and repeats REPEATED_STEP_FRACTION of the steps.
    """
    steps = max(1, round(steps * training_run.step_multiplier))
    groups = [
        {"params": [weights for weights in network.parameters() if weights.ndim > 1], "weight_decay": weight_decay},
        {"params": [weights for weights in network.parameters() if weights.ndim <= 1], "weight_decay": 0.0},
    ]
    optimiser = torch.optim.AdamW(groups, fused=True)
    decay = max(0.0, 1 - 1 / (EMA_WINDOW_FRACTION * steps))
    average = AveragedModel(network, multi_avg_fn=get_ema_multi_avg_fn(decay), use_buffers=True)
    state: dict[str, Any] = {"network": network, "optimiser": optimiser, "average": average}
    checkpoint = training_run.work_directory / f"{name}.pt"
    if checkpoint.exists():
        first_step = _restore_checkpoint(state, checkpoint)
    elif training_run.previous_run:
        first_step = _restore_checkpoint(state, training_run.previous_run.work_directory / checkpoint.name) - math.ceil(
            REPEATED_STEP_FRACTION * steps
        )
    else:
        first_step = 0
    saved_at = time.monotonic()
    for step in training_run.progress(range(first_step, steps), f"Training {name}"):
        progress = step / steps
        for group in optimiser.param_groups:
            group["lr"] = (
                learning_rate * min(1, (step + 1) / steps / WARM_UP_FRACTION) * (1 + math.cos(math.pi * progress)) / 2
            )
        batch_loss = compute_loss(np.random.default_rng([training_run.seed, step]), progress)
        optimiser.zero_grad()
        batch_loss.backward()
        nn.utils.clip_grad_norm_(network.parameters(), 5.0)
        optimiser.step()
        average.update_parameters(network)
        if time.monotonic() - saved_at > CHECKPOINT_SECONDS or step + 1 == steps:
            partial_file = checkpoint.with_suffix(".part")
            torch.save({"step": step + 1} | {key: part.state_dict() for key, part in state.items()}, partial_file)
            partial_file.replace(checkpoint)
            saved_at = time.monotonic()
    network.load_state_dict(average.module.state_dict())
    return network.eval()


def _restore_checkpoint(state: Mapping[str, Any], checkpoint: Path) -> int:
    """Return the number of finished steps."""
    stored = torch.load(checkpoint, map_location=DEVICE, weights_only=True)
    for key, part in state.items():
        part.load_state_dict(stored[key])
    return int(stored["step"])


def sample_item[Item](random: np.random.Generator, items: Sequence[Item]) -> Item:
    return items[int(random.integers(len(items)))]


def sample_across_groups[Item](
    random: np.random.Generator, groups: Mapping[Any, Sequence[Item]], count: int
) -> list[Item]:
    """Sample each group by the square root of its size, so that a large group does not dominate a small one."""
    pools = list(groups.values())
    weights = np.sqrt([len(pool) for pool in pools])
    return [sample_item(random, pools[index]) for index in random.choice(len(pools), count, p=weights / weights.sum())]
