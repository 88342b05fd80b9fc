"""The release, for run folders and for the two ends of a connection to compare."""

__version__ = "0.3.1"
