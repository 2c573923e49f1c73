"""Where sequences are saved, and under what key: our own store, or the file of `--use_cache`."""

import logging
from importlib.metadata import version
from typing import Any

from sqlitedict import SqliteDict

from shear_lmeval.engine import Stepper
from shear_lmeval.errors import explain
from shear_lmeval.generation.journal import Journal
from shear_lmeval.generation.question import digest
from shear_lmeval.generation.resuming import Resuming, Table
from shear_lmeval.method import Method
from shear_lmeval.paths import cache_dir
from shear_lmeval.settings import ENGINE_SETTINGS, Settings
from shear_lmeval.vllm_engine.arguments import SPEED_ONLY

logger = logging.getLogger(f"lm_eval.{__name__}")  # the harness shows only its own loggers

# These change nothing but rounding, and are what people adjust before they go on with a failed run.
HARMLESS = {
    *("batch_size", "max_batch_size", "token", "cache_dir", "device", "device_map"),
    *("parallelize", "max_memory", "max_memory_per_gpu", "max_cpu_memory", "offload_folder", "resume"),
    *ENGINE_SETTINGS,
    *SPEED_ONLY,
}


def own_table(theirs: SqliteDict) -> Table:
    """A table of our own in the user's cache file.

    The harness keys its table on the prompt alone, and answers from it without asking the model. So that
    table is hidden behind a temporary one of the same name: we never read another model's entries, and no
    other model reads ours.
    """
    columns = "key TEXT PRIMARY KEY, value BLOB"
    theirs.conn.execute(f'CREATE TEMP TABLE IF NOT EXISTS "{theirs.tablename}" ({columns})')
    theirs.commit()
    return SqliteDict(theirs.filename, "shear", autocommit=True, encode=bytes, decode=bytes)


def without(settings: Settings, parts: str | None) -> Settings:
    """The method less some of its parts, joined by +, and with no probe to weigh its votes."""
    kept = "+".join(sorted({*settings.method.split("+")} - {*(parts or "").split("+")}))
    return settings.model_copy(update={"method": kept or "vanilla", "vote_weight": "count"})


def resuming(
    engine: Stepper, table: Table | None, model: Any, settings: Settings, method: Method
) -> Resuming:
    """`model` is anything that tells this model from another. With no `table`, our own store serves."""
    plain = without(settings, settings.vote)  # a vote's settings show in its requests
    shaping = {name: value for name, value in plain.resolved().items() if name not in HARMLESS}
    described, reader = method.describe() | {"settings": shaping}, None
    if method.tap and not plain.needs_artifact:
        reader = digest(described.pop("artifact"), described.pop("alpha_scale"))
    scope = digest(version("shear-lmeval"), model, described)
    if table is None:
        table = Journal(cache_dir() / "sequences" / scope[:16])
    return Resuming(engine, table, scope, reader, _warn)


def _warn(error: Exception) -> None:
    logger.warning(f"A sequence could not be saved ({explain(error)}). The run goes on, but may not resume.")
