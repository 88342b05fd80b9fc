"""Why a site's reply is left out. These fixed words are all that the server learns of a failure."""

REASONS = {
    "offline": "is not connected",
    "late": "missed the deadline",
    "unreachable": "lost its connection, or its app did not run",
    "failed": "failed, and its own log says why",
    "version": "runs another version of fedpoint",
    "few rows": "has too few training rows to keep any one of them hidden",
    "changed data": "holds other rows or frozen weights than when the run began",
    "lost state": "has lost the state that it saved for this run",
    "other model": "builds another model than the server",
    "malformed": "sent a reply that cannot be read",
    "wrong shape": "sent a reply of the wrong shape or size",
    "wrong round": "answered another round",
    "rejoining": "is back, and waits to be taken in again",
    "duplicate": "sent a reply twice",
    "not finite": "sent values that are not finite",
}


class Fault(Exception):
    def __init__(self, reason: str) -> None:
        super().__init__(f"The site {REASONS[reason]}.")
        self.reason = reason
