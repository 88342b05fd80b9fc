"""Small convex federations for the tests of guarantees and plans."""

import numpy as np

import fedpoint as fp

EQUAL, UNEQUAL = (20, 20, 20, 20), (60, 8, 3, 9)


def model(name="logistic", l2=0.3):
    return {"logistic": fp.Logistic(3, l2), "softmax": fp.Softmax(3, 3, l2), "ridge": fp.Ridge(3, l2)}[name]


def clients(name="logistic", sizes=EQUAL, turn=0.0):
    """Each client's features have a mean of their own. `turn` rotates all features."""
    rng, made = np.random.default_rng(0), []
    rotation = np.array([[np.cos(turn), -np.sin(turn), 0], [np.sin(turn), np.cos(turn), 0], [0, 0, 1]])
    for size in sizes:
        x = rng.normal(size=(size, 3)) + rng.normal(size=3) / 2
        score = x @ [2, -1, 0.5] + rng.normal(size=size) + rng.normal()
        y = {"logistic": (score > 0) * 1, "softmax": np.digitize(score, [-1, 1]), "ridge": score}[name]
        made.append((x @ rotation, y))
    return made
