"""`--use_cache`, keyed on everything that can change a result."""

from collections.abc import MutableMapping
from typing import Any

from lm_eval.api.model import CacheHook
from sqlitedict import SqliteDict


def take_over(hook: CacheHook) -> MutableMapping[str, Any] | None:
    """Returns a table of our own in the user's cache file.

    The harness keys its table on the prompt alone, and answers from it without asking the model. So that
    table is hidden behind a temporary one of the same name: we never read another model's entries, and no
    other model reads ours.
    """
    theirs = hook.dbdict
    if theirs is None:
        return None
    theirs.conn.execute(
        f'CREATE TEMP TABLE IF NOT EXISTS "{theirs.tablename}" (key TEXT PRIMARY KEY, value BLOB)'
    )
    theirs.commit()
    return SqliteDict(theirs.filename, tablename="shear", autocommit=True, encode=str, decode=str)
