"""Seeding. RNGs are reseeded from the seed, stage, epoch and step, so checkpoints need no RNG state."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from visionkit.errors import OptionError

_default_seed = 0


def seed_everything(seed: int) -> None:
    """Seed torch, NumPy and `random`, and set the Engine's default `seed`. Call it before building the model.

    The data split has a separate seed, so that runs with different seeds use the same test images.
    """
    global _default_seed
    if not isinstance(seed, int | np.integer) or not 0 <= seed < 2**32:
        raise OptionError(f"`seed` must be an integer in [0, {2**32 - 1}]; got {seed!r}.")
    _default_seed = int(seed)
    seed_globals(_default_seed)
    torch.manual_seed(_default_seed)


def get_default_seed() -> int:
    return _default_seed


def derive_seed(*position: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(position).encode(), digest_size=4).digest())


def seed_torch(seed: int, device: torch.device) -> None:
    """Seed only the generators in use; `torch.manual_seed` seeds every backend and is too slow per step."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":  # `torch.cuda.manual_seed` seeds the current GPU, which may not be `device`
        torch.cuda.default_generators[device.index].manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)


def seed_globals(seed: int) -> None:
    """Seed the global generators that a user's dataset and transforms may use."""
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


@contextmanager
def preserve_rng_state(device: torch.device) -> Iterator[None]:
    """Restore the state of the global generators on exit."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    accelerators = [] if device.type == "cpu" else [device]
    try:
        with torch.random.fork_rng(accelerators, device_type=device.type):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
