"""Tables, from a site's file to tensors. Only summaries and the encoding, both JSON, pass between sites.

table = read_table(path, options)                      # at a site
train, test = split_rows(table, options, seed, name)   # at a site
summary = summarize(train, options)                    # at a site
encoding = merge({name: summary, ...}, options)        # anywhere
x, y = encode(train, encoding)                         # at a site
"""

from fedpoint.data.tables.encoding import Encoding, encode, encode_features, encode_target, labelled, merge
from fedpoint.data.tables.options import TableOptions
from fedpoint.data.tables.reading import holds_tables, read_features, read_table, read_tables
from fedpoint.data.tables.splitting import split_rows
from fedpoint.data.tables.summary import Summary, summarize
from fedpoint.data.tables.table import Table

__all__ = [
    "Encoding",
    "Summary",
    "Table",
    "TableOptions",
    "encode",
    "encode_features",
    "encode_target",
    "holds_tables",
    "labelled",
    "merge",
    "read_features",
    "read_table",
    "read_tables",
    "split_rows",
    "summarize",
]
