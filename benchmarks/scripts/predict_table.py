"""`fedpoint predict` by hand, for the model that train_table.py wrote."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import torch

model = pd.read_csv("run/model.csv", index_col=0)
table = pd.concat({file.name: pd.read_csv(file) for file in sorted(Path(sys.argv[1]).glob("*.csv"))})
features = pd.get_dummies(table, dtype=float).assign(bias=1.0).reindex(columns=model.index, fill_value=0.0)
x = torch.tensor(((features - model["mean"]) / model["scale"]).to_numpy())
chance = (x @ torch.tensor(model["weight"].to_numpy())).sigmoid().numpy()
columns = {"file": table.index.get_level_values(0), "prediction": np.where(chance > 0.5, "yes", "no")}
columns |= {"probability_no": 1 - chance, "probability_yes": chance}
pd.DataFrame(columns).to_csv("predictions.csv", index=False)
