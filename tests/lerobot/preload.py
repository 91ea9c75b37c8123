"""Imports LeRobot's policies, and adds a small image encoder to torchvision's. The ranks' fork server imports this."""

from collections import OrderedDict

import lerobot.policies.act.modeling_act
import lerobot.policies.diffusion.modeling_diffusion
import lerobot.policies.smolvla.modeling_smolvla  # noqa: F401
import torchvision
from torch import nn


def resnet_tiny(norm_layer=nn.BatchNorm2d, **_):
    """Has the parts of a ResNet that the policies look for. The smallest real one has 11 million weights."""
    layer4 = nn.Sequential(nn.Conv2d(3, 16, 16, stride=16, bias=False), norm_layer(16), nn.ReLU())
    return nn.Sequential(OrderedDict(layer4=layer4, avgpool=nn.AdaptiveAvgPool2d(1), fc=nn.Linear(16, 1)))


torchvision.models.resnet_tiny = resnet_tiny
