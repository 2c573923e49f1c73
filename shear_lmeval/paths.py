"""Where shipped and built files live."""

import os
from pathlib import Path

import platformdirs


def shipped(name: str) -> Path:
    """`tasks` or `artifacts`: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parent
    return package / name if (package / name).is_dir() else package.parent / name


def cache_dir() -> Path:
    return Path(os.environ.get("SHEAR_CACHE_DIR") or platformdirs.user_cache_path("shear-lmeval"))
