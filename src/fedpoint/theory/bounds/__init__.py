"""Convergence bounds as plain functions of their constants.

They check the ranges of their arguments, but cannot check that the constants are true of your problem:
`result.guarantee()` does that. `docs/guarantees.md` gives the assumptions and `docs/proofs.md` the proofs.

A function with a `steps` argument returns a curve: entry `l` holds after `l` steps, and entry 0 is the start.
"""

from fedpoint.theory.bounds.averaged import averaged_residual, one_block_residual
from fedpoint.theory.bounds.blocks import ORDERS, block_moments, moment_limit, quantile_from_moments
from fedpoint.theory.bounds.contraction import (
    bounded_error_limit,
    contraction_rms,
    contraction_rms_limit,
    fixed_point_certificate,
    gradient_certificate,
    markov_quantile,
    mean_distance,
    mean_rate,
    one_block_quantile,
    weighted_path_length,
)
from fedpoint.theory.bounds.federated import Gains, federated_averagedness, federated_gains, server_recursion
from fedpoint.theory.bounds.savic import (
    SavicConstants,
    savic_any_beta,
    savic_any_beta_nonconvex,
    savic_best_lr,
    savic_heterogeneous,
    savic_identical,
    savic_identical_schedule,
    savic_largest_lr,
    savic_smallest_beta,
    scaling_growth,
)

__all__ = [
    "ORDERS",
    "Gains",
    "SavicConstants",
    "averaged_residual",
    "block_moments",
    "bounded_error_limit",
    "contraction_rms",
    "contraction_rms_limit",
    "federated_averagedness",
    "federated_gains",
    "fixed_point_certificate",
    "gradient_certificate",
    "markov_quantile",
    "mean_distance",
    "mean_rate",
    "moment_limit",
    "one_block_quantile",
    "one_block_residual",
    "quantile_from_moments",
    "savic_any_beta",
    "savic_any_beta_nonconvex",
    "savic_best_lr",
    "savic_heterogeneous",
    "savic_identical",
    "savic_identical_schedule",
    "savic_largest_lr",
    "savic_smallest_beta",
    "scaling_growth",
    "server_recursion",
    "weighted_path_length",
]
