"""Bounds, certificates and planning."""

from fedpoint.theory import bounds as bounds
