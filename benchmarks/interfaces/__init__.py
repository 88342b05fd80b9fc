"""The interfaces other than `fp.simulate`, each beside its plain loop.

Each module has a class of settings. Its `measure(side, rounds, device)` gives a `Measurement`.
"""
