"""Plots and HTML reports, made from plain data."""
