import shutil
import socket
import threading
from types import SimpleNamespace

import pytest
import uvicorn
from fastapi.testclient import TestClient

from tests.annotation.review_page import ReviewPage
from tests.browsers import open_page
from visionkit.annotation.api import build_review_api
from visionkit.annotation.loader import open_review_session


@pytest.fixture
def workspace(photos, tmp_path):
    """Return the paths of a labelled dataset, an unlabelled image pool and a review manifest.

    `data` has 6 images per class in class directories. `image_pool` has the other 14, named like `red-7.png`.
    """
    for path in photos.glob("*/*.png"):
        class_name = path.parent.name
        is_labelled = int(path.stem) < 6
        destination = tmp_path / (
            f"data/{class_name}/{path.name}" if is_labelled else f"pool/{class_name}-{path.name}"
        )
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, destination)
    return SimpleNamespace(
        data=tmp_path / "data", image_pool=tmp_path / "pool", manifest_path=tmp_path / "labels.csv"
    )


class ReviewClient(TestClient):
    """Test client that sends the same API requests as the review page."""

    def get_items(self, queue, query="", count=200, skipped_ids=()):
        request_body = {"queue": queue, "query": query, "count": count, "skipped_ids": skipped_ids}
        return self.post("/queue", json=request_body).raise_for_status().json()["items"]

    def annotate_items(self, items, action):
        changes = [
            {
                "id": item["id"],
                "before": item["annotation"],
                "action": action(item) if callable(action) else action,
            }
            for item in items
        ]
        for name in {
            name for change in changes if isinstance(change["action"], list) for name in change["action"]
        }:
            self.post("/classes", json={"name": name})
        return self.post("/labels", json=changes)

    def get_summary(self):
        return self.get("/summary").raise_for_status().json()


@pytest.fixture
def start_review(workspace):
    def create_client(data=None, **options):
        session = open_review_session(data, workspace.manifest_path, **options)
        return ReviewClient(build_review_api(session), base_url="http://localhost")

    return create_client


@pytest.fixture(scope="module")
def review_server():
    """A running server. A test replaces its `app` to serve another session."""
    listener = socket.create_server(("127.0.0.1", 0))
    handle = SimpleNamespace(app=None, url=f"http://127.0.0.1:{listener.getsockname()[1]}")

    async def dispatch_request(scope, receive, send):
        await handle.app(scope, receive, send)

    server = uvicorn.Server(uvicorn.Config(dispatch_request, log_config=None, lifespan="off"))
    (thread := threading.Thread(target=server.run, args=([listener],))).start()
    yield handle
    server.should_exit = True
    thread.join()


@pytest.fixture
def open_session_page(browser, review_server):
    def open_session(session, manifest_path, viewport_size=(1000, 640), queue=""):
        review_server.app = build_review_api(session)
        open_page(browser, f"{review_server.url}/#{queue}", *viewport_size)
        (page := ReviewPage(browser, manifest_path)).wait_until_idle()
        return page

    yield open_session
    browser.get("about:blank")
