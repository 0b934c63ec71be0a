"""Logging to MLflow."""

import os
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from visionkit.engine.callbacks.tracker import ExperimentTracker
from visionkit.registry import register

_MAX_KEY_LENGTH = 240
_MAX_VALUE_LENGTH = 6000


@register("callback", "mlflow")
class MLflow(ExperimentTracker):
    """Log settings, training curves and metrics to MLflow.

    Inside `mlflow.start_run()`, it logs to the active run and leaves it open, unless `experiment`,
    `tracking_uri` or `run_name` is set.

    Args:
        experiment: The experiment name, created if missing. Defaults to MLflow's active experiment.
        tracking_uri: A server or database URI. Defaults to MLflow's setting, or else to `./mlflow.db`.
        run_name: Defaults to the name of the run directory.
        files: Also upload the report, `metrics.json` and subgroup metrics; they expose images, paths and IDs.
    """

    title = "MLflow"
    extra = "mlflow"
    packages = ("mlflow-skinny", "sqlalchemy", "alembic")

    def __init__(
        self,
        experiment: str | None = None,
        tracking_uri: str | None = None,
        run_name: str | None = None,
        files: bool = False,
    ) -> None:
        super().__init__()
        self.experiment = experiment
        self.tracking_uri = tracking_uri
        self.run_name = run_name
        self.files = files

    def _open_run(self, name: str | None, previous_id: str | None) -> str:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        import mlflow

        self._client = client = mlflow.MlflowClient(self.tracking_uri)
        active_run = None if self.tracking_uri or self.experiment or self.run_name else mlflow.active_run()
        self._is_external_run = active_run is not None
        if active_run is not None:
            return active_run.info.run_id
        if previous_id and self._is_existing_run(previous_id):
            client.update_run(previous_id, status="RUNNING")
            return previous_id
        return client.create_run(self._resolve_experiment_id(), run_name=self.run_name or name).info.run_id

    def _is_existing_run(self, run_id: str) -> bool:
        from mlflow.exceptions import MlflowException

        try:
            return self._client.get_run(run_id).info.lifecycle_stage == "active"
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return False

    def _resolve_experiment_id(self) -> str:
        # `mlflow.set_experiment` stores the active experiment in environment variables.
        name = self.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME")
        if name is None:
            return os.environ.get("MLFLOW_EXPERIMENT_ID", "0")
        experiment = self._client.get_experiment_by_name(name)
        return experiment.experiment_id if experiment else self._client.create_experiment(name)

    def _log_settings(self, settings: dict[str, Any]) -> None:
        from mlflow.entities import Param

        # MLflow rejects a second value for an existing key.
        logged_params = self._client.get_run(str(self.run_id)).data.params
        new_settings = {
            key: value for key, value in _sanitize_keys(settings).items() if key not in logged_params
        }
        params = [Param(key, str(value)[:_MAX_VALUE_LENGTH]) for key, value in new_settings.items()]
        self._client.log_batch(str(self.run_id), params=params)

    def _log_epoch(self, epoch: int, values: dict[str, float]) -> None:
        from mlflow.entities import Metric

        timestamp = int(time.time() * 1000)
        metrics = [Metric(key, value, timestamp, epoch) for key, value in _sanitize_keys(values).items()]
        self._client.log_batch(str(self.run_id), metrics)

    def _log_results(self, scores: dict[str, float], files: Sequence[Path], epoch: int) -> None:
        self._log_epoch(epoch, scores)
        for file in files:
            self._client.log_artifact(str(self.run_id), str(file))

    def _close_run(self, finished: bool) -> None:
        if not self._is_external_run:
            self._client.set_terminated(str(self.run_id), "FINISHED" if finished else "FAILED")


def _sanitize_keys(mapping: dict[str, Any]) -> dict[str, Any]:
    """Replace the characters that MLflow rejects in keys, and add a numeric suffix to colliding keys."""
    sanitized_mapping: dict[str, Any] = {}
    for name, value in mapping.items():
        key = re.sub(r"[^\w. -]|^\.", "_", name)[:_MAX_KEY_LENGTH]
        sanitized_mapping[f"{key} {len(sanitized_mapping)}" if key in sanitized_mapping else key] = value
    return sanitized_mapping
