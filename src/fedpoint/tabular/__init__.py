"""From tables to a fitted model and its predictions, with nothing to tune.

result = fp.tabular.fit("visits.csv", target="readmitted", client_column="hospital")
result.save("runs/visits")
fp.tabular.predict("runs/visits", "new.csv")
"""

from fedpoint.data.tables import TableOptions
from fedpoint.tabular.evaluation import Tally, add_tallies, scores, tally
from fedpoint.tabular.federation import Federation, prepare
from fedpoint.tabular.notes import table_notes
from fedpoint.tabular.prediction import evaluate, predict
from fedpoint.tabular.training import ROUNDS, TOLERANCE, convex_model, describe, fit

__all__ = [
    "ROUNDS",
    "TOLERANCE",
    "Federation",
    "TableOptions",
    "Tally",
    "add_tallies",
    "convex_model",
    "describe",
    "evaluate",
    "fit",
    "predict",
    "prepare",
    "scores",
    "table_notes",
    "tally",
]
