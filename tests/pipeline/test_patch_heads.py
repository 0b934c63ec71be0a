import torch
from torch.nn import functional

from visionkit.pipeline.crossfit.patch_heads import _MaxPooledLinear


def test_sparse_gradients_equal_dense_gradients():
    generator = torch.Generator().manual_seed(0)
    patches, weight, bias, output_gradients = (
        torch.randn(shape, generator=generator) for shape in ((3, 7, 4), (5, 4), (5,), (3, 5))
    )
    parameters = weight.requires_grad_(), bias.requires_grad_()
    actual, expected = (
        (maxima, *torch.autograd.grad(maxima, parameters, output_gradients))
        for maxima in (
            _MaxPooledLinear.apply(patches, *parameters),
            functional.linear(patches, *parameters).amax(dim=1),
        )
    )
    torch.testing.assert_close(actual, expected)
