"""Operators over blocks that carry their constants, and the ways to build one from others."""

from fedpoint.operators.blocks import update_blocks
from fedpoint.operators.combinators import combine, compose, douglas_rachford, forward_backward, relax
from fedpoint.operators.linear import affine, prox_quadratic
from fedpoint.operators.maps import (
    gradient_step,
    project_ball,
    project_box,
    project_consensus,
    prox_l1,
    proximal,
)
from fedpoint.operators.operator import Operator

__all__ = [
    "Operator",
    "affine",
    "combine",
    "compose",
    "douglas_rachford",
    "forward_backward",
    "gradient_step",
    "project_ball",
    "project_box",
    "project_consensus",
    "prox_l1",
    "prox_quadratic",
    "proximal",
    "relax",
    "update_blocks",
]
