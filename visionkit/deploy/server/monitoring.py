"""Prometheus metrics, and drift detection over the most recent predictions."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from fastapi import FastAPI, Request, Response
from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.exposition import choose_encoder
from starlette.exceptions import HTTPException

from visionkit.deploy.batch_inference import DecodedImage
from visionkit.deploy.drift import DriftResult, evaluate_drift, measure_images
from visionkit.deploy.predictor import Predictor
from visionkit.errors import VisionkitError
from visionkit.evaluation.drift import ImageMeasurements
from visionkit.prediction import Prediction
from visionkit.web.middleware import AsciiJsonResponse

_WINDOW_SIZE = 200


class DecodedUpload(NamedTuple):
    """A decoded image and its original (width, height)."""

    image: DecodedImage
    size: tuple[int, int]


class Monitor:
    """A thread-safe predictor of uploads that records their statistics, but no pixels or names."""

    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor
        self._recent_measurements: deque[ImageMeasurements] = deque(maxlen=_WINDOW_SIZE)
        # Each application has its own registry, so that one process can serve several models.
        self.registry = CollectorRegistry()
        self.registry.register(self)
        self.duration = Histogram(
            "visionkit_predict_duration_seconds", "Time to decode and predict.", registry=self.registry
        )
        self.errors = Counter("visionkit_predict_errors", "Uploads that failed.", registry=self.registry)
        self._predictions = Counter("visionkit_predictions", "Images predicted.", registry=self.registry)
        self._labels = Counter("visionkit_labels", "Predictions by label.", ["label"], registry=self.registry)
        self._reviews = Counter(
            "visionkit_reviews", "Predictions that need review.", ["reason"], registry=self.registry
        )

    def predict_uploads(self, uploads: list[DecodedUpload]) -> list[Prediction]:
        images = [upload.image for upload in uploads]
        predictions, outputs = self._predictor.predict_decoded(images)
        for prediction in predictions:
            self.count_prediction(prediction)
        if (model_card := self._predictor.card).drift_reference:
            sizes = [upload.size for upload in uploads]
            batch = measure_images(model_card, (pixels for pixels, _ in images), sizes, *outputs)
            for index in range(len(uploads)):
                self._recent_measurements.append(ImageMeasurements(*(rows[[index]] for rows in batch)))
        return predictions

    def count_prediction(self, prediction: Prediction) -> None:
        self._predictions.inc()
        for label in prediction.given:
            self._labels.labels(label).inc()
        for reason in prediction.review_reasons:
            self._reviews.labels(reason).inc()

    def detect_drift(self) -> DriftResult:
        return evaluate_drift(self._predictor.card, self._recent_measurements.copy())

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """Yield the drift gauges for a scrape, or none if drift cannot be tested."""
        try:
            result = self.detect_drift()
        except VisionkitError:
            return
        yield GaugeMetricFamily(
            "visionkit_drift", "1 if the recent images have drifted.", int(result.drifted)
        )
        p_values = GaugeMetricFamily("visionkit_drift_p_value", "Drift p-value by check.", labels=["check"])
        for check in result.checks:
            p_values.add_metric([check.name], check.p_value)
        yield p_values
        if (accuracy := result.estimated_accuracy) is not None:
            yield GaugeMetricFamily("visionkit_estimated_accuracy", "On the recent images.", accuracy)


def add_monitoring_routes(app: FastAPI, monitor: Monitor) -> None:
    @app.get("/drift", name="drift", response_model=DriftResult)
    def detect_drift() -> AsciiJsonResponse:
        """Test the last 200 predicted images for drift. The status is 409 if that is not yet possible."""
        try:
            return AsciiJsonResponse(monitor.detect_drift().to_dict())
        except VisionkitError as error:
            raise HTTPException(409, str(error)) from error

    @app.get("/metrics", name="metrics", response_class=Response)
    def export_metrics(request: Request) -> Response:
        """Return the metrics in Prometheus's text format."""
        encode_metrics, content_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode_metrics(monitor.registry), media_type=content_type)
