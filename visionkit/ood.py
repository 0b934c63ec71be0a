"""Out-of-distribution (OOD) detection by distance from the training features."""

import base64
import dataclasses
import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from visionkit.utils.schema import declare_stored_keys

# The maximum fraction of in-distribution images that are flagged.
FALSE_POSITIVE_RATE = 0.03
_MAX_COMPONENT_COUNT = 48


@declare_stored_keys("threshold", "width", "length", "basis")
@dataclass(frozen=True)
class OodDetector:
    """Out-of-distribution detector based on the PCA reconstruction error of square-rooted features.

    Attributes:
        threshold: The reconstruction error above which an image is out-of-distribution.
        feature_width: The number of features.
        min_norm: The median norm of the square-rooted training features. Shorter vectors are scaled up to
            it, because an image with near-zero activations would otherwise have a small error.
        encoded_basis: The mean, then the principal components, as little-endian float16 rows in base64.
    """

    threshold: float
    feature_width: int
    min_norm: float
    encoded_basis: str = field(repr=False)

    @classmethod
    def fit(cls, train_features: np.ndarray, validation_features: np.ndarray) -> OodDetector:
        """Fit the PCA on `train_features` and the threshold on `validation_features`.

        Both have shape (num_samples, num_features).
        """
        min_norm = float(np.median(np.linalg.norm(_compute_signed_sqrt(train_features), axis=1)))
        features = _compute_signed_sqrt(train_features, min_norm)
        mean = features.mean(axis=0)
        component_count = min(_MAX_COMPONENT_COUNT, len(features) // 4, features.shape[1] // 4)
        components = np.linalg.svd(features - mean, full_matrices=False).Vh[:component_count]
        basis = np.vstack([mean, components]).astype("<f2")
        detector = cls(0.0, features.shape[1], min_norm, base64.b64encode(basis.tobytes()).decode())
        distances = np.sort(detector.compute_distances(validation_features))
        # In-distribution distances exceed the `rank`-th smallest with probability <= FALSE_POSITIVE_RATE.
        rank = min(math.ceil((len(distances) + 1) * (1 - FALSE_POSITIVE_RATE)), len(distances))
        # The margin prevents rounding errors from flagging the image that defines the threshold.
        return dataclasses.replace(detector, threshold=float(distances[rank - 1]) * 1.001 + 1e-6)

    @cached_property
    def _basis_matrix(self) -> np.ndarray:
        values = np.frombuffer(base64.b64decode(self.encoded_basis), "<f2")
        return values.reshape(-1, self.feature_width).astype(np.float32)

    def compute_distances(self, features: np.ndarray) -> np.ndarray:
        """Return the (num_samples,) reconstruction errors of `features` (num_samples, num_features)."""
        return self.project_features(features)[1]

    def project_features(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the (num_samples, num_components) principal components, and `compute_distances`."""
        centered_features = _compute_signed_sqrt(features, self.min_norm) - self._basis_matrix[0]
        components = self._basis_matrix[1:]
        # einsum avoids BLAS, whose busy-waiting threads would compete with the model's next forward pass.
        projections = np.einsum("nd,kd->nk", centered_features, components)
        residuals = centered_features - np.einsum("nk,kd->nd", projections, components)
        return projections, np.linalg.norm(residuals, axis=1)

    def detect_outliers(self, features: np.ndarray) -> np.ndarray:
        return self.compute_distances(features) > self.threshold


def _compute_signed_sqrt(features: np.ndarray, min_norm: float = 0.0) -> np.ndarray:
    """Return the signed square roots of `features` (num_samples, num_features), row norms >= `min_norm`.

    The square root reduces the influence of large features on the reconstruction error.
    """
    roots = np.sign(features) * np.sqrt(np.abs(features))
    return roots * np.maximum(min_norm / (np.linalg.norm(roots, axis=1, keepdims=True) + 1e-12), 1)
