"""The parts that the networks share: ImageNet trunks from timm, and a pyramid that merges their stages."""

from collections.abc import Sequence

import timm
from timm.layers.conv_bn_act import ConvNormAct
from torch import Tensor, nn
from torch.nn import functional

RESNET_18 = "resnet18.tv_in1k"
CONVNEXT_PICO = "convnext_pico.d1_in1k"
STAGE_CHANNELS = (64, 128, 256, 512)  # of both trunks, at strides 4, 8, 16 and 32


def create_resnet(stages: Sequence[int], *, pretrained: bool = True) -> nn.Module:
    """Return a trunk for greyscale images that gives the outputs of `stages`, which index STAGE_CHANNELS."""
    indices = [stage + 1 for stage in stages]  # timm counts the stem
    trunk: nn.Module = timm.create_model(RESNET_18, pretrained, features_only=True, out_indices=indices, in_chans=1)
    return trunk


def create_convnext(stages: Sequence[int], *, pretrained: bool = True) -> nn.Module:
    """As `create_resnet`. The wide layers are linear instead of convolutions, since only those quantise well.

    The first stage and the depthwise kernels are frozen: their gradients take a CPU longest, and gain least.
    """
    trunk: nn.Module = timm.create_model(
        CONVNEXT_PICO, features_only=True, out_indices=stages, in_chans=1, conv_mlp=False
    )
    if pretrained:
        weights = timm.create_model(
            CONVNEXT_PICO, True, features_only=True, out_indices=stages, in_chans=1
        ).state_dict()
        trunk.load_state_dict({key: weights[key].reshape(value.shape) for key, value in trunk.state_dict().items()})
    for name, parameter in trunk.named_parameters():
        parameter.requires_grad_(not name.startswith(("stem", "stages_0")) and "conv_dw" not in name)
    return trunk


def normalise_channels(maps: Tensor, channel_count: int) -> Tensor:
    """Normalise the output of a ConvNeXt stage, whose magnitude differs widely between stages."""
    return functional.layer_norm(maps.permute(0, 2, 3, 1), [channel_count]).permute(0, 3, 1, 2)


def create_conv_block(in_channels: int, out_channels: int, *, stride: int = 1, padding: int = 1) -> nn.Module:
    return ConvNormAct(in_channels, out_channels, 3, stride, padding)


class Pyramid(nn.Module):
    """Merges maps, each half the size of the one before, into one map of the first one's size."""

    def __init__(self, channel_counts: Sequence[int], width: int) -> None:
        super().__init__()
        self.laterals = nn.ModuleList(nn.Conv2d(count, width, 1) for count in channel_counts)
        self.merge = create_conv_block(width, width)

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        merged = self.laterals[-1](maps[-1])
        for level in reversed(range(len(maps) - 1)):
            merged = self.laterals[level](maps[level]) + functional.interpolate(merged, scale_factor=2.0)
        result: Tensor = self.merge(merged)
        return result
