"""A private DuckDB database, which can reach no network and no file outside a scratch folder of its own."""

import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import duckdb
import torch


class Database(NamedTuple):
    connection: Any
    scratch: Path


@contextmanager
def private_database() -> Iterator[Database]:
    """Opening one takes as long as reading thousands of rows, so the files of a folder take turns in it."""
    offline: dict[str, Any] = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    # DuckDB would count cores that this process may not use, and its threads would then hinder each other.
    config = offline | {"threads": torch.get_num_threads()}
    with tempfile.TemporaryDirectory() as scratch, closing(duckdb.connect(config=config)) as connection:
        connection.execute("SET temp_directory = ?", [scratch])
        connection.execute("SET allowed_directories = ?", [[scratch]])
        connection.execute("SET enable_external_access = false")
        yield Database(connection, Path(scratch))
