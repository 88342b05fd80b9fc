"""The simulator: every client and trial of a run in one process."""
