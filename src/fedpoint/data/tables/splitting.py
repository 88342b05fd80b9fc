"""Which rows are held out for testing. A site's split depends on nothing at other sites."""

import hashlib

import numpy as np

from fedpoint import streams
from fedpoint.data.tables.names import fold
from fedpoint.data.tables.options import TableOptions
from fedpoint.data.tables.table import Table


def split_rows(table: Table, options: TableOptions, seed: int, site: str) -> tuple[Table, Table]:
    """The training rows and the test rows. Rows without a target are in neither.

    Test rows are spread evenly over the target's values. With a group column, a hash of the group decides
    instead, so that a patient seen at two sites is on the same side at both.
    """
    table = table.take(table.column(options.target).present(table.rows))
    if options.group:
        groups, owners = np.unique(table.values(options.group), return_inverse=True)
        keys = table.column(options.group).keys
        hashes = b"".join(
            hashlib.blake2b(f"{seed}/{keys[group]}".encode(), digest_size=4).digest() for group in groups
        )
        held_out = (np.frombuffer(hashes, "<u4") < options.test_fraction * 2**32)[owners]
    else:
        (words,) = streams.words(streams.keys(seed, f"test rows/{fold(site)}", 0, 0, 0), len(table) + 1)
        order = np.lexsort((words[1:], table.values(options.target)))
        passed = np.floor(streams.fractions(words[:1]) + options.test_fraction * np.arange(len(table) + 1))
        held_out = np.zeros(len(table), bool)
        held_out[order] = np.diff(passed) > 0
        held_out &= not held_out.all()
    return table.take(~held_out), table.take(held_out)
