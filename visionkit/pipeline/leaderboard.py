"""Measurement of a candidate's size and latency, and assembly of a run's leaderboard."""

import json
import time

import numpy as np
import torch

from visionkit.deploy.torch_backend import TorchBackend
from visionkit.engine.seeding import preserve_rng_state
from visionkit.errors import ModelError
from visionkit.model_card import ModelCard
from visionkit.pipeline.job import FitResult, TrainingJob
from visionkit.report.leaderboard import LeaderboardEntry as LeaderboardEntry
from visionkit.runs import RunDirectory, RunFile
from visionkit.utils.schema import decode_record, encode_record
from visionkit.utils.storage import write_atomically

# Timing stops after `_MAX_TIMED_CALLS` calls or `_TIMING_BUDGET_SECONDS`, whichever is reached first.
_MAX_TIMED_CALLS = 5
_TIMING_BUDGET_SECONDS = 0.05


def save_search_leaderboard(job: TrainingJob, run_directory: RunDirectory) -> None:
    """Store `job.leaderboard`, because a resumed run reads `recipe.toml` instead of repeating the search."""
    if job.leaderboard:
        text = json.dumps(encode_record(list(job.leaderboard)), indent=2)
        write_atomically(run_directory / RunFile.LEADERBOARD, text + "\n")


def build_leaderboard(
    job: TrainingJob, run_directory: RunDirectory, fit_result: FitResult, fit_seconds: float
) -> list[LeaderboardEntry]:
    """Return the stored leaderboard of the search or, if there is none, one entry for `job.model`."""
    if run_directory.has_file(RunFile.LEADERBOARD):
        path = run_directory / RunFile.LEADERBOARD
        try:
            return [decode_record(LeaderboardEntry, fields) for fields in json.loads(path.read_bytes())]
        except (ValueError, TypeError) as error:
            raise ModelError(f"{path} is corrupt ({error}). Delete it, and resume the run.") from error
    history = fit_result.history
    held_out = fit_result.held_out
    score = history[fit_result.best_epoch - 1].get(f"val_{job.data.task.selection_metric}")
    entry = create_entry(
        job.recipe.candidate or str(job.recipe.model.name),
        job,
        # `fit_seconds` omits the epochs before an interruption, which `history` includes.
        seconds=max(fit_seconds, sum(row.get("seconds", 0) for row in history)),
        score=None if fit_result.sets_threshold else score,
        held_out=len(held_out.indices if held_out else job.data.splits["val"]),
        selected=True,
    )
    return [entry]


def create_entry(
    candidate: str,
    job: TrainingJob,
    *,
    seconds: float,
    score: float | None = None,
    held_out: int = 0,
    selected: bool = False,
) -> LeaderboardEntry:
    """Return the entry of `job.model`, with its measured latency and size. Non-finite values become None."""
    return LeaderboardEntry(
        candidate,
        score=to_finite_float(score),
        seconds=round(seconds, 3),
        latency_ms=round(measure_latency_ms(job), 3),
        size_mb=measure_size_mb(job.model),
        selected=selected,
        held_out=held_out,
    )


def to_finite_float(value: float | None) -> float | None:
    return float(value) if value is not None and np.isfinite(value) else None


def measure_size_mb(model: torch.nn.Module) -> float:
    """Return the size of the parameters and persistent buffers of `model` as float32, in megabytes."""
    tensors = (value for value in model.state_dict().values() if isinstance(value, torch.Tensor))
    return sum(tensor.numel() for tensor in tensors) * torch.float32.itemsize / 1e6


def measure_latency_ms(job: TrainingJob) -> float:
    """Return the minimum time that `predict`'s backend takes for one preprocessed image, in milliseconds.

    The backend runs a copy of `job.model`. It copies its outputs to the CPU, which synchronizes the device.
    """
    model_card = ModelCard(
        job.data.classes,
        job.preprocessing,
        None,
        mirror_average=job.recipe.mirror_average,
        task=job.data.task,
    )
    backend = TorchBackend(job.model, model_card, job.device)
    pixels = np.full((1, *job.preprocessing.shape), 128, np.uint8)
    durations: list[float] = []
    with preserve_rng_state(job.device):
        backend(pixels)  # builds the optimized copy and compiles its kernels
        while len(durations) < _MAX_TIMED_CALLS and sum(durations) < _TIMING_BUDGET_SECONDS:
            start_time = time.perf_counter()
            backend(pixels)
            durations.append(time.perf_counter() - start_time)
    return 1000 * min(durations)
