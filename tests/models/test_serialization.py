import safetensors.torch
import torch
from torch import nn

from visionkit.models.serialization import copy_weights, serialize_weights


def test_serialized_weights_equal_copy_of_tied_and_channels_last_weights():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Linear(4, 4), nn.Linear(4, 4))
    model.to(memory_format=torch.channels_last)
    model[3].weight = model[2].weight
    assert serialize_weights(model) == safetensors.torch.save(copy_weights(model))
