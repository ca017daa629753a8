"""What is left to do: the input's rows, less those that have a result. It is kept on disk, so memory stays flat."""

import json
import sqlite3
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tokenbus_cli.batch.input_file import RESULT_ID_PREFIX, CustomId, InvalidLine, Request, Row
from tokenbus_cli.batch.output_file import Result

# A row's `key` is the JSON of its custom_id, or its result's id if it has none.
SCHEMA = """
PRAGMA journal_mode = OFF;
CREATE TABLE done (key TEXT PRIMARY KEY, result_id TEXT, has_failed INTEGER) WITHOUT ROWID;
CREATE TABLE seen (key TEXT PRIMARY KEY, line_number INTEGER) WITHOUT ROWID;
CREATE TABLE requests (result_id TEXT, custom_id TEXT, route TEXT, body BLOB);
CREATE TABLE invalid_lines (result_id TEXT, custom_id TEXT, line_number INTEGER, code TEXT, cause TEXT);
"""


@dataclass
class Counts:
    """Of the input's rows."""

    num_rows: int = 0
    num_valid: int = 0
    num_to_send: int = 0
    num_done: int = 0  # by earlier runs
    num_failed: int = 0  # of those that are done
    num_changed: int = 0  # of those that are done, since their results were written


class Plan:
    """Takes the results of earlier runs first, and then the rows."""

    def __init__(self) -> None:
        self.counts = Counts()
        self.first_invalid_line: InvalidLine | None = None
        # With no name, SQLite keeps 2 MB in memory, and the rest in a file that it unlinks at once.
        self._database = sqlite3.connect("")
        self._database.executescript(SCHEMA)

    def add_results(self, results: Iterable[Result]) -> None:
        records = ((_key(result.custom_id, result.id), result.id, result.has_failed) for result in results)
        self._database.executemany("INSERT OR REPLACE INTO done VALUES (?, ?, ?)", records)

    def add_rows(self, rows: Iterable[tuple[int, Row]]) -> None:
        for line_number, row in rows:
            row = self._refuse_duplicate(row, line_number)
            self.counts.num_rows += 1
            if isinstance(row, Request):
                self.counts.num_valid += 1
            elif self.first_invalid_line is None:
                self.first_invalid_line = row
            if not self._count_if_done(row):
                self._store(row)

    def requests(self) -> Iterator[Request]:
        for result_id, custom_id, route, body in self._database.execute("SELECT * FROM requests ORDER BY rowid"):
            yield Request(result_id, json.loads(custom_id), route, body)

    def invalid_lines(self) -> Iterator[InvalidLine]:
        for result_id, custom_id, *details in self._database.execute("SELECT * FROM invalid_lines ORDER BY rowid"):
            yield InvalidLine(result_id, json.loads(custom_id), *details)

    def close(self) -> None:
        self._database.close()

    def _refuse_duplicate(self, row: Row, line_number: int) -> Row:
        """The first row keeps the custom_id, so that whoever joins the results by it finds exactly one."""
        if row.custom_id is None:
            return row
        key = _key(row.custom_id, row.result_id)
        is_new = self._database.execute("INSERT OR IGNORE INTO seen VALUES (?, ?)", (key, line_number)).rowcount
        if is_new:
            return row
        (first_line_number,) = self._database.execute("SELECT line_number FROM seen WHERE key = ?", (key,)).fetchone()
        cause = f"its custom_id {key} is a duplicate of that of line {first_line_number}"
        return InvalidLine.at(line_number, "duplicate_custom_id", cause)

    def _count_if_done(self, row: Row) -> bool:
        key = _key(row.custom_id, row.result_id)
        found = self._database.execute("SELECT result_id, has_failed FROM done WHERE key = ?", (key,)).fetchone()
        if found is None:
            return False
        result_id, has_failed = found
        self.counts.num_done += 1
        self.counts.num_failed += has_failed
        if result_id.startswith(RESULT_ID_PREFIX) and result_id != row.result_id:
            self.counts.num_changed += 1
        return True

    def _store(self, row: Row) -> None:
        custom_id = json.dumps(row.custom_id)
        if isinstance(row, Request):
            self.counts.num_to_send += 1
            request = (row.result_id, custom_id, row.route, row.body)
            self._database.execute("INSERT INTO requests VALUES (?, ?, ?, ?)", request)
        else:
            invalid_line = (row.result_id, custom_id, row.line_number, row.code, row.cause)
            self._database.execute("INSERT INTO invalid_lines VALUES (?, ?, ?, ?, ?)", invalid_line)


def _key(custom_id: CustomId | None, result_id: str) -> str:
    return result_id if custom_id is None else json.dumps(custom_id)
