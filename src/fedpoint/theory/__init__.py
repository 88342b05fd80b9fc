"""Bounds, certificates and planning."""
