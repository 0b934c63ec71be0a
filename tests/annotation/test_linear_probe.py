from pathlib import Path

import numpy as np

from visionkit.annotation.image_pool import ImagePool
from visionkit.annotation.linear_probe import TrainingLabels, fit_linear_probe
from visionkit.annotation.rows import Annotation, ManifestRow


def test_new_label_without_negatives_is_not_predicted_for_dissimilar_images():
    annotations = [("glass", "dent (unknown)"), ("metal", "dent (unknown)")] * 6 + [("dent",)]
    rows = [
        ManifestRow(Path(f"{index}.png"), Annotation(labels, "given"))
        for index, labels in enumerate(annotations)
    ]
    rows += [ManifestRow(Path(f"pool/{index}.png"), Annotation()) for index in range(3)]
    embeddings = np.eye(3, dtype=np.float32)[[0, 1] * 6 + [2] + [0, 1, 2]]
    indices = np.arange(len(rows))
    pool = ImagePool([row.id for row in rows], [], embeddings, indices, np.empty((0, 2), int), indices, {})
    labels = TrainingLabels.from_rows(rows, is_multilabel=True)
    predicted_matrix = labels.predict_label_matrix(fit_linear_probe(pool, labels).probabilities)
    assert predicted_matrix[-3:, labels.classes.index("dent")].tolist() == [False, False, True]
