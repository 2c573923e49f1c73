"""Hub datasets, read from the folder `SHEAR_DATA_DIR` when it is set and downloaded otherwise."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from shear_lmeval.errors import ShearError

if TYPE_CHECKING:
    from datasets import Dataset

GATED = {"Idavidrein/gpqa"}


def load_split(repo: str, config: str | None, split: str) -> "Dataset":
    import datasets  # seconds to import, and a user's own file does not need it

    with _explained(repo):
        folder = _local(repo)
        if folder is None:
            return datasets.load_dataset(repo, config, split=split)
        # The lasting cache knows a folder by its name and card alone, so it would serve another copy's rows.
        with tempfile.TemporaryDirectory() as scratch:
            path = str(folder.resolve(strict=True))
            return datasets.load_dataset(path, config, split=split, cache_dir=scratch, keep_in_memory=True)


def dataset_file(repo: str, filename: str) -> Path:
    """One raw file of a dataset's repository."""
    from huggingface_hub import hf_hub_download

    with _explained(repo):
        if folder := _local(repo):
            (folder / filename).stat()
            return folder / filename
        return Path(hf_hub_download(repo, filename, repo_type="dataset"))


def _local(repo: str) -> Path | None:
    root = os.environ.get("SHEAR_DATA_DIR")
    return Path(root).expanduser() / repo if root else None


@contextmanager
def _explained(repo: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the Hub client, datasets and Arrow share no base class
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        if folder := _local(repo):
            message = (
                f"Cannot read {repo} from {folder} ({cause}). "
                "Put a copy there, or unset SHEAR_DATA_DIR to download it from the Hugging Face Hub."
            )
        else:
            message = (
                f"Cannot download {repo} from the Hugging Face Hub ({cause}). "
                f"Check the network, or set SHEAR_DATA_DIR to a folder that holds a copy under {repo}/."
            )
        if repo in GATED:
            message += (
                " It is gated: accept the terms on its Hub page, then run `hf auth login` or set HF_TOKEN."
            )
        raise ShearError(message) from error
