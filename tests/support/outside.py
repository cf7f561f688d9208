"""A backend from outside the package, on the public interface alone: rows of an SQLite file.

Importing this module registers it. Its URLs are sqlite://<database file>.db/<folder>.
"""

import sqlite3
import time
from contextlib import closing, contextmanager

from ckptmgr.errors import StorageError
from ckptmgr.storage.backends import Backend, Entry, register_backend

NAME = "sqlite"
_SCHEMA = "CREATE TABLE IF NOT EXISTS files (key TEXT PRIMARY KEY, modified REAL, data BLOB)"


class SQLiteBackend(Backend):
    def __init__(self, url, storage_options, config):
        self.url = url.rstrip("/")
        database, _, self._root = self.url.removeprefix("sqlite://").partition(".db")
        self._database = f"{database}.db"

    def list(self, folder, *, recursive=False):
        prefix = f"{self._key(folder)}/"
        query = "SELECT key, length(data), modified FROM files WHERE substr(key, 1, ?) = ?"
        entries = set()
        for key, size, modified in self._run(query, len(prefix), prefix):
            name = key.removeprefix(prefix)
            if "/" in name and not recursive:
                entries.add(Entry(name.partition("/")[0], is_folder=True))
            else:
                entries.add(Entry(name, size=size, modified=modified))
        return tuple(entries)

    def read(self, path, start, stop):
        rows = self._run("SELECT data FROM files WHERE key = ?", self._key(path))
        if not rows:
            raise FileNotFoundError(self.url_of(path))
        return rows[0][0][start:stop]

    def write(self, path, data, *, parents=True):
        self._run("REPLACE INTO files VALUES (?, ?, ?)", self._key(path), time.time(), bytes(data))

    def write_parts(self, path, size, parts, *, parents=True):
        data = b"".join(bytes(part) for part in parts)
        if len(data) != size:
            raise StorageError(f"{self.url_of(path)} should have {size} bytes, not {len(data)}")
        self.write(path, data)

    def create(self, path, data):
        try:
            self._run("INSERT INTO files VALUES (?, ?, ?)", self._key(path), time.time(), data)
        except sqlite3.IntegrityError:
            raise FileExistsError(self.url_of(path)) from None

    def remove(self, path):
        self._run("DELETE FROM files WHERE key = ?", self._key(path))

    def _key(self, path):
        return f"{self._root}/{path}" if path else self._root

    def _run(self, query, *values):
        with self._connected() as database:
            return database.execute(query, values).fetchall()

    @contextmanager
    def _connected(self):
        """A connection for each call, which makes it safe for threads and forks."""
        try:
            with closing(sqlite3.connect(self._database, 60, isolation_level=None)) as database:
                database.execute("PRAGMA synchronous = OFF")
                database.execute(_SCHEMA)
                yield database
        except sqlite3.OperationalError as error:
            raise StorageError(f"Cannot use {self.url}: {error}") from error


register_backend(NAME, SQLiteBackend)
