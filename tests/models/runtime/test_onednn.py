import copy

import pytest
import torch
from torch import nn

from tests.engine.subprocesses import ChildProcess
from visionkit import Engine
from visionkit.models.runtime.onednn import NarrowConvolutionGuard, use_onednn_linear


def assert_training_matches_float64():
    """The float64 reference bypasses oneDNN."""
    torch.set_num_threads(2)
    torch.manual_seed(0)
    inputs = torch.randn(32, 3, 56, 56)
    labels = torch.arange(32) % 8
    for channels in (2, 4, 7, 12):
        model = nn.Sequential(
            nn.Conv2d(3, channels, 3, padding=1),
            nn.Conv2d(channels, 8, 1, stride=2),
            nn.AdaptiveMaxPool2d(1),
            nn.Flatten(),
        )
        reference = copy.deepcopy(model).double()
        optimizer = torch.optim.SGD(reference.parameters(), 0.1)
        for _ in range(2):
            optimizer.zero_grad()
            nn.functional.cross_entropy(reference(inputs.double()), labels).backward()
            optimizer.step()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        Engine(model, optimizer=optimizer, device="cpu", progress=False).train((inputs, labels), 2)
        torch.testing.assert_close(model.state_dict(), reference.float().state_dict(), atol=1e-4, rtol=0)


def test_narrow_strided_convolution_trains_correctly_on_two_threads(tmp_path):
    # The overflow causes a hang or a crash, so the training runs in a subprocess.
    status, output = ChildProcess(tmp_path / "log", assert_training_matches_float64, OMP_NUM_THREADS=2).wait()
    assert status == 0, output


@pytest.mark.parametrize(
    ("layer", "is_affected"),
    [
        (nn.Conv2d(15, 8, 1, stride=2), True),
        (nn.Conv2d(4, 8, 1, stride=(1, 2)), True),
        (nn.ConvTranspose2d(32, 4, 1, stride=2), True),
        (nn.Conv2d(16, 8, 1, stride=2), False),
        (nn.Conv2d(4, 8, 1), False),
        (nn.Conv2d(4, 8, 3, stride=2), False),
    ],
)
def test_guard_makes_only_affected_convolutions_contiguous(layer, is_affected):
    inputs = torch.randn(2, layer.in_channels, 8, 8).to(memory_format=torch.channels_last)
    layer.to(memory_format=torch.channels_last)
    with NarrowConvolutionGuard() as guard:
        outputs = layer(inputs)
    assert guard.triggered == outputs.is_contiguous() == is_affected
    torch.testing.assert_close(outputs, layer(inputs))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("shape", [(3, 8), (3, 5, 8), (3, 5, 4, 8), (1, 1, 8), (3, 0, 8)])
@pytest.mark.parametrize("has_bias", [True, False])
def test_onednn_linear_matches_torch(shape, dtype, has_bias):
    layer = nn.Linear(8, 6, bias=has_bias, dtype=dtype)
    layer.register_forward_hook(lambda _layer, _inputs, outputs: 2 * outputs)
    inputs = torch.randn(shape[::-1], dtype=dtype).permute(*reversed(range(len(shape))))
    expected = layer(inputs)
    use_onednn_linear(layer)
    tolerances = {"rtol": 0, "atol": 0.05} if dtype == torch.bfloat16 else {}
    torch.testing.assert_close(layer(inputs), expected, **tolerances)
