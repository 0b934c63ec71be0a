"""Patches that skip or reuse slow work whose result a test does not assert. Subprocesses apply them too."""

import contextlib
import copy
import functools
import importlib
import os
from types import SimpleNamespace

import jinja2
import numpy as np
import pytest
from matplotlib.figure import Figure

from visionkit.datasets.cache import feature_computation
from visionkit.datasets.cache.module_digest import compute_module_digest
from visionkit.datasets.shortcuts import regions
from visionkit.deploy.onnx import tracing
from visionkit.models.backbones.feature_extractors import TransformerFeatureExtractor
from visionkit.models.runtime.runner import get_batch_size
from visionkit.report import media
from visionkit.report.figures import FIGURE_BUILDERS

# Other tests build every figure and render every template, but do not draw the figures or search the image
# borders for shortcuts. Those two steps take most of the time of a small run.
FULL_REPORT_PATHS = (
    "tests/datasets/shortcuts/",
    "tests/report/",
    "tests/tasks/",
    "tests/workflows/test_audit.py",
    "tests/workflows/test_figures.py",
)
TEMPLATE_CACHE_VARIABLE = "VISIONKIT_TEST_TEMPLATE_CACHE"
_EMPTY_FIGURE_URL = "data:image/svg+xml;base64,PHN2Zy8+"
_FIGURES_MODULE = importlib.import_module("visionkit.workflows.figures")
_BLANK_FIGURE_BUILDERS = {
    name: lambda content, build_figure=build_figure: build_figure(content) and Figure((1, 1))
    for name, build_figure in FIGURE_BUILDERS.items()
}
# Each entry has a module, an attribute's name, its original value and its stub.
_REPORT_STUBS = [
    (media, "encode_figure_url", media.encode_figure_url, lambda _: _EMPTY_FIGURE_URL),
    (regions, "screen_regions", regions.screen_regions, lambda *_: [np.zeros((len(regions.REGIONS), 0))]),
    (_FIGURES_MODULE, "FIGURE_BUILDERS", FIGURE_BUILDERS, _BLANK_FIGURE_BUILDERS),
]
_init_extractor = TransformerFeatureExtractor.__init__


def patch_slow_operations(patch):
    """Apply the patches that suit every test, with the `pytest.MonkeyPatch` `patch`."""
    patch.setattr(os, "fsync", lambda _: None)  # no test simulates a power failure
    # No test depends on the measured latency.
    patch.setattr("visionkit.deploy.export_check._TIMED_BATCH_COUNT", 1)
    patch.setattr("visionkit.pipeline.leaderboard._MAX_TIMED_CALLS", 1)
    # Compile the templates once for the hundreds of reports that the tests render.
    bytecode_cache = jinja2.FileSystemBytecodeCache(os.environ[TEMPLATE_CACHE_VARIABLE])
    patch.setattr(
        "visionkit.report.page.Environment",
        functools.partial(jinja2.Environment, bytecode_cache=bytecode_cache),
    )
    # A GPU pads a batch of features to as many as 1,024 images, which a simulated GPU computes on the CPU.
    patch.setattr(feature_computation, "get_batch_size", _get_feature_batch_size)
    patch.setattr(tracing, "trace_model", _memoize_traces(tracing.trace_model))
    patch.setattr(TransformerFeatureExtractor, "__init__", _init_truncated_extractor)


def _get_feature_batch_size(preprocessing, device):
    batch_size = get_batch_size(preprocessing, device)
    return batch_size if device.type == "cpu" else min(batch_size, 16)


def _memoize_traces(trace_model):
    """Return a `trace_model` that converts equal models to ONNX only once. Many tests export one run."""

    traces = {}

    def trace_once(source):
        key = compute_module_digest(source.module), source.samples.shape[1:]
        if key not in traces:
            traces[key] = trace_model(source)
        return copy.deepcopy(traces[key])

    return trace_once


@contextlib.contextmanager
def enable_full_reports(is_enabled):
    """Within the block, draw figures and screen image regions only if `is_enabled`."""
    with pytest.MonkeyPatch.context() as patch:
        for target, name, original, stub in _REPORT_STUBS:
            patch.setattr(target, name, original if is_enabled else stub)
        yield


def _init_truncated_extractor(extractor, network, *arguments):
    """Keep the first 3 of DINOv2's 12 blocks, which have identical architectures."""
    truncated_network = SimpleNamespace(embedding=network.embedding, blocks=network.blocks[:3])
    _init_extractor(extractor, truncated_network, *arguments)


def restore_transformer_depth(patch):
    patch.setattr(TransformerFeatureExtractor, "__init__", _init_extractor)
