"""Methods, step sizes and seeds compared in one call."""

from fedpoint.comparison.outcome import Comparison
from fedpoint.comparison.running import compare

__all__ = ["Comparison", "compare"]
