import numpy as np
import pytest
from torch import nn

from tests.accelerator import simulate_accelerator
from visionkit.images import Preprocessing
from visionkit.models import for_inference
from visionkit.models.runtime.runner import InferenceRunner


@pytest.mark.parametrize(("groups", "is_contiguous"), [(1, False), (3, True)])
def test_grouped_convolutions_get_contiguous_tensors_on_cuda(groups, is_contiguous):
    contiguity = []
    with simulate_accelerator("cuda") as gpu:
        network = for_inference(nn.Conv2d(3, 6, 3, groups=groups), gpu.device)
        network.register_forward_pre_hook(lambda _, inputs: contiguity.append(inputs[0].is_contiguous()))
        InferenceRunner(network, gpu.device, Preprocessing(size=8)).run_batch(
            np.zeros((2, 8, 8, 3), np.uint8)
        )
        assert contiguity == [network.weight.is_contiguous()] == [is_contiguous]
