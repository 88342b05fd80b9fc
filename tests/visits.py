"""A made-up table of hospital visits."""

import numpy as np
import pandas as pd


def visits(rows=300, seed=0):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "hospital": random.choice(["North", "São Paulo", "West"], rows),
            "age": random.integers(20, 90, rows),
            "cost": random.uniform(100, 9000, rows).round(2),
            "ward": random.choice(["Cardiología", "Surgery"], rows),
            "seen": (pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(0, 300, rows), "D")).date,
        }
    )
    odds = (frame["age"] - 55) / 10 + 2 * (frame["ward"] == "Surgery") - 1
    frame["readmitted"] = np.where(random.logistic(size=rows) < odds, "yes", "no")
    return frame


def saved(frame, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    frame.to_csv(path, index=False, **options)
    return path
