"""Values on disk by key, in files that are only ever appended to.

Each writer has a file of its own, so processes and machines share a folder with no locks. Each record is one
line with a checksum, so damage costs only the records that it touches.
"""

import time
import uuid
import zlib
from contextlib import suppress
from pathlib import Path


class Journal:
    """Reads what the folder held when it was opened. Of two records with one key, the older file's stands."""

    def __init__(self, folder: Path) -> None:
        self._own = folder / f"{time.time_ns()}-{uuid.uuid4().hex[:8]}.log"
        self._places: dict[bytes, tuple[Path, int]] = {}
        for path in sorted(folder.glob("*.log")):
            with suppress(OSError), path.open("rb") as file:
                offset = 0
                for line in file:
                    if record := _parse(line):
                        self._places.setdefault(record[0], (path, offset))
                    offset += len(line)

    def get(self, key: str) -> bytes | None:
        with suppress(KeyError, OSError):  # the folder may be cleared at any time
            path, offset = self._places[key.encode()]
            with path.open("rb") as file:
                file.seek(offset)
                if (record := _parse(file.readline())) and record[0] == key.encode():
                    return record[1]
        return None

    def __setitem__(self, key: str, value: bytes) -> None:
        """A key has no white space, and a value no line break."""
        record = b"%s %s" % (key.encode(), value)
        self._own.parent.mkdir(parents=True, exist_ok=True)
        with self._own.open("ab") as file:
            file.write(b"\n%08x %s" % (zlib.crc32(record), record))  # the break parts it from a torn one


def _parse(line: bytes) -> tuple[bytes, bytes] | None:
    checksum, _, record = line.removesuffix(b"\n").partition(b" ")
    key, _, value = record.partition(b" ")
    return (key, value) if checksum == b"%08x" % zlib.crc32(record) else None
