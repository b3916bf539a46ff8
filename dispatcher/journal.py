"""The dispatcher's journal: the current records in SQLite, so its size follows the state's."""

import contextlib
import json
import os
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from feedline.dispatcher.records import KINDS, Record, durable_fields
from feedline.pipeline.errors import ServiceError

VERSION = 1

_SCHEMA = f"""
BEGIN;
CREATE TABLE records (kind TEXT, id TEXT, fields TEXT NOT NULL, PRIMARY KEY (kind, id));
CREATE TABLE parts (dataset TEXT, number INT, data BLOB NOT NULL, PRIMARY KEY (dataset, number));
PRAGMA user_version = {VERSION};
COMMIT;
"""


class Journal:
    """With no folder it is kept in memory."""

    def __init__(self, folder: Path | None) -> None:
        self.path = ":memory:" if folder is None else folder / "journal.sqlite"
        try:
            if folder is not None:
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                # It holds code that workers will run, and whatever that code captured.
                os.close(os.open(self.path, os.O_CREAT | os.O_RDONLY, 0o600))
            self._db = sqlite3.connect(self.path, timeout=1, isolation_level=None)
            self._prepare()
        except (OSError, sqlite3.Error) as error:
            raise self._unusable(error) from None

    def _prepare(self) -> None:
        # The lock comes first: it makes WAL safe on NFS, and keeps out a second dispatcher.
        for pragma in (
            "locking_mode = EXCLUSIVE",
            "auto_vacuum = FULL",
            "journal_mode = WAL",
            "synchronous = FULL",
            "journal_size_limit = 4194304",
        ):
            self._db.execute(f"PRAGMA {pragma}")
        self._db.executescript("BEGIN EXCLUSIVE; COMMIT;")
        (version,) = self._db.execute("PRAGMA user_version").fetchone()
        if version > VERSION:
            raise ServiceError(
                f"The journal {self.path} has version {version}, and this Feedline reads up to "
                f"{VERSION}. Upgrade it, or choose another --work-dir."
            )
        if version == 0:
            self._db.executescript(_SCHEMA)

    def _unusable(self, error: Exception) -> ServiceError:
        if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
            return ServiceError(
                f"Another dispatcher is using {self.path}. Choose another --work-dir."
            )
        return ServiceError(
            f"Cannot use the journal {self.path}: {error}. Choose another --work-dir, or move the "
            "journal away to start without it."
        )

    def records(self) -> list[Record]:
        try:
            rows = self._db.execute("SELECT kind, fields FROM records").fetchall()
            return [KINDS[kind](**json.loads(fields)) for kind, fields in rows]
        except (sqlite3.Error, ValueError, TypeError, KeyError) as error:
            raise self._unusable(error) from None

    def write(
        self,
        records: Mapping[tuple[str, str], Record | None],
        parts: Mapping[str, Sequence[bytes]] | None = None,
    ) -> None:
        """Stores all of it durably, or raises `sqlite3.Error` and stores none. None erases."""
        with self._transaction():
            for (kind, name), record in records.items():
                if record is not None:
                    row = (kind, name, json.dumps(durable_fields(record)))
                    self._db.execute("INSERT OR REPLACE INTO records VALUES (?, ?, ?)", row)
                    continue
                self._db.execute("DELETE FROM records WHERE kind = ? AND id = ?", (kind, name))
                if kind == "dataset":
                    self._db.execute("DELETE FROM parts WHERE dataset = ?", (name,))
            for name, datas in (parts or {}).items():
                self._db.execute("DELETE FROM parts WHERE dataset = ?", (name,))
                rows = ((name, number, data) for number, data in enumerate(datas))
                self._db.executemany("INSERT INTO parts VALUES (?, ?, ?)", rows)

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        self._db.execute("BEGIN")
        try:
            yield
            self._db.execute("COMMIT")
        finally:
            if self._db.in_transaction:
                self._db.execute("ROLLBACK")

    def part(self, dataset: str, number: int) -> bytes | None:
        query = "SELECT data FROM parts WHERE dataset = ? AND number = ?"
        row = self._db.execute(query, (dataset, number)).fetchone()
        return None if row is None else bytes(row[0])

    def close(self) -> None:
        self._db.close()
