"""The ways to run rounds."""
