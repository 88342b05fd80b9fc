"""Operators over blocks that carry their constants."""
