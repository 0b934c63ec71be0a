import contextlib

import pytest

from visionkit.search import candidate, finetuning_candidates
from visionkit.search.ranking import Ranking


@pytest.fixture(scope="session")
def force_last_trial():
    """Return a context manager in which fine-tuning is short and never skipped, and the last trial wins."""

    @contextlib.contextmanager
    def patch_search():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(candidate, "_MIN_STEPS", 10)
            patch.setattr(finetuning_candidates, "_SAMPLE_COUNT", 1)
            patch.setattr(finetuning_candidates, "_should_finetune", lambda *_: True)
            patch.setattr(Ranking, "_is_better", lambda *_: True)
            yield

    return patch_search


@pytest.fixture(scope="session")
def search_photos(make_photos, tmp_path_factory):
    """Images that are large enough to select the pretrained candidates."""
    return make_photos(tmp_path_factory.mktemp("search_photos"), count_per_class=20, size=72)
