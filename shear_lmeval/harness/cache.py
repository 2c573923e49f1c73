"""`--use_cache`, keyed on everything that can change a result."""

from collections.abc import Iterable
from importlib.metadata import version
from typing import Any

import pydantic
import torch
from lm_eval.models.huggingface import HFLM
from pydantic_core import to_json
from sqlitedict import SqliteDict

from shear_lmeval.editing.identity import checkpoint_version, weight_sample
from shear_lmeval.generation.question import digest

# These change nothing but rounding, and are what people adjust before they go on with a failed run.
HARMLESS = {
    *("batch_size", "max_batch_size", "draft", "kv_tokens", "token", "cache_dir", "device", "device_map"),
    *("parallelize", "max_memory", "max_memory_per_gpu", "max_cpu_memory", "offload_folder"),
}


class Cache:
    """A table of our own in the user's cache file.

    The harness keys its table on the prompt alone, and answers from it without asking the model. So that
    table is hidden behind a temporary one of the same name: we never read another model's entries, and no
    other model reads ours.
    """

    def __init__(self, theirs: SqliteDict, fingerprint: str) -> None:
        columns = "key TEXT PRIMARY KEY, value BLOB"
        theirs.conn.execute(f'CREATE TEMP TABLE IF NOT EXISTS "{theirs.tablename}" ({columns})')
        theirs.commit()
        self._table = SqliteDict(theirs.filename, "shear", autocommit=True, encode=to_json, decode=bytes)
        self._fingerprint = fingerprint

    def load(self, keys: Iterable[str], kind: Any) -> dict[str, Any]:
        adapter = pydantic.TypeAdapter(kind)
        saved = {key: self._table.get(self._fingerprint + key) for key in keys}
        return {key: adapter.validate_json(value) for key, value in saved.items() if value}

    def save(self, key: str, result: Any) -> None:
        self._table[self._fingerprint + key] = result


def fingerprint(lm: HFLM, arguments: dict[str, Any], method: dict[str, Any]) -> str:
    versions: list[Any]
    if isinstance(lm.pretrained, str):
        names = filter(None, (lm.pretrained, lm.peft, lm.delta))
        versions = [checkpoint_version(name, lm.revision, arguments.get("subfolder")) for name in names]
    else:  # a model in memory may have been changed anywhere
        versions = [weight.sum(dtype=torch.float64).item() for weight in lm.model.parameters()]
    given = {name: value for name, value in (arguments | method["settings"]).items() if name not in HARMLESS}
    model = [versions, weight_sample(lm.model), lm.model.dtype, lm.model.config.to_dict()]
    return digest(version("shear-lmeval"), model, method | {"settings": given})
