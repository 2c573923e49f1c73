from pathlib import Path

import pytest

SHARED = Path(__file__).parents[2] / "shared" / "data"


@pytest.fixture(scope="session")
def shared_data():
    """Real benchmarks and traces, which are not ours to ship."""
    if not SHARED.is_dir():
        pytest.skip("needs ../shared/data")
    return SHARED
