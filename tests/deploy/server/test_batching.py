import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx2
import numpy as np
import pytest
from PIL import Image

from visionkit.deploy.backend import ModelOutputs
from visionkit.deploy.predictor import Predictor
from visionkit.deploy.server import create_app
from visionkit.deploy.server.batching import RequestBatcher
from visionkit.errors import ModelError
from visionkit.images import Preprocessing
from visionkit.model_card import ModelCard
from visionkit.prediction import Prediction


def test_queued_inputs_are_batched_and_survive_cancellation_and_errors():
    batches = []

    def compute_reciprocals(values):
        batches.append(values)
        return [1 / value for value in values]

    async def submit_inputs(executor):
        batcher = RequestBatcher(compute_reciprocals, executor, max_batch_size=2)
        executor.submit((all_queued := threading.Event()).wait, 30)
        tasks = [asyncio.create_task(batcher.process_input(value)) for value in (0, 1, 2, 3, 4, 5)]
        await asyncio.sleep(0)
        tasks[3].cancel()
        await asyncio.sleep(0)
        all_queued.set()
        return await asyncio.gather(*tasks, return_exceptions=True)

    with ThreadPoolExecutor(1) as executor:
        results = asyncio.run(submit_inputs(executor))
    assert batches == [[0, 1], [0], [1], [2, 4], [5]]
    assert isinstance(results[0], ZeroDivisionError)
    assert [*results[1:3], *results[4:]] == [1, 0.5, 0.25, 0.2]


@pytest.mark.parametrize("is_thread_safe", [False, True])
def test_concurrent_requests_get_their_own_responses(is_thread_safe, tmp_path):
    pytest.importorskip("fastapi")

    def compute_logits(batch):
        return ModelOutputs(*[batch[:, 0, 0].astype(np.float32)] * 2)

    compute_logits.batch_size = 4
    compute_logits.is_thread_safe = is_thread_safe
    colors = ["red", "green", "blue"]
    app = create_app(Predictor(ModelCard(colors, Preprocessing(size=2)), compute_logits))
    for color in colors:
        Image.new("RGB", (4, 4), color).save(tmp_path / color, "PNG")
    (tmp_path / "empty").touch()
    names = [*colors, "empty"] * 4

    async def post_files():
        async with httpx2.AsyncClient(
            transport=httpx2.ASGITransport(app), base_url="http://localhost"
        ) as client:
            uploads = [{"file": (name, (tmp_path / name).read_bytes())} for name in names]
            return await asyncio.gather(*(client.post("/predict", files=files) for files in uploads))

    bodies = [response.json() for response in asyncio.run(post_files())]
    assert [body["path"] for body in bodies] == names
    assert [body.get("label") for body in bodies] == [*colors, None] * 4


def test_non_finite_output_fails_only_its_own_request():
    def compute_logits(batch):
        return ModelOutputs(*[np.where(batch[:, 0, 0] > 0, 1.0, np.nan)] * 2)

    predictor = Predictor(ModelCard(["a", "b", "c"], Preprocessing(size=2)), compute_logits)

    async def submit_images(executor):
        batcher = RequestBatcher(lambda images: predictor.predict_decoded(images)[0], executor, 3)
        executor.submit((all_queued := threading.Event()).wait, 30)
        images = [(np.full((2, 2, 3), value, np.uint8), []) for value in (1, 0, 1)]
        results = asyncio.gather(*map(batcher.process_input, images), return_exceptions=True)
        await asyncio.sleep(0)
        all_queued.set()
        return await results

    with ThreadPoolExecutor(1) as executor:
        results = asyncio.run(submit_images(executor))
    assert [type(result) for result in results] == [Prediction, ModelError, Prediction]
