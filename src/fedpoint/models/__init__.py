"""A module and its loss as gradient and curvature functions; convex and reference models."""
