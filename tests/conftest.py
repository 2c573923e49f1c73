from pathlib import Path

import pytest

SHARED = Path(__file__).parents[2] / "shared" / "data"


@pytest.fixture(scope="session")
def shared_data():
    """Real benchmarks and traces, which are not ours to ship."""
    if not SHARED.is_dir():
        pytest.skip("needs ../shared/data")
    return SHARED


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    """No test sees the user's artifacts and traces, or another test's."""
    monkeypatch.setenv("SHEAR_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def talker_folder(tmp_path_factory):
    """A tiny model with a real tokenizer, saved as a checkpoint. It writes short paragraphs with numbers."""
    from transformers import AutoTokenizer

    from tests import tiny

    tokenizer, folder = AutoTokenizer.from_pretrained(tiny.SMOL), tmp_path_factory.mktemp("talker")
    tiny.talker(tokenizer, tiny.WORDS, seed=2).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(autouse=True)
def small_first_store(monkeypatch):
    """So that the KV pools grow under a tiny model, as they do in a long run."""
    monkeypatch.setattr("shear_lmeval.engine.store.FIRST_SIZE", 8)
