"""The training engine and its callbacks."""

from visionkit.engine.callbacks.base import Callback
from visionkit.engine.callbacks.checkpoint import Checkpoint
from visionkit.engine.callbacks.clipping import GradientClipping
from visionkit.engine.callbacks.early_stopping import EarlyStopping
from visionkit.engine.callbacks.mlflow import MLflow
from visionkit.engine.callbacks.schedules import CosineLR, ExponentialLR
from visionkit.engine.callbacks.tensorboard import TensorBoard
from visionkit.engine.callbacks.torch_scheduler import TorchScheduler
from visionkit.engine.callbacks.wandb import WandB
from visionkit.engine.callbacks.weight_average import WeightAverage
from visionkit.engine.engine import Engine
from visionkit.engine.lr_finder import RateSearch
from visionkit.engine.results import History, Result
from visionkit.engine.seeding import seed_everything
from visionkit.engine.state import State

__all__ = [
    "Callback",
    "Checkpoint",
    "CosineLR",
    "EarlyStopping",
    "Engine",
    "ExponentialLR",
    "GradientClipping",
    "History",
    "MLflow",
    "RateSearch",
    "Result",
    "State",
    "TensorBoard",
    "TorchScheduler",
    "WandB",
    "WeightAverage",
    "seed_everything",
]
