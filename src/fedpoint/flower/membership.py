"""Whose rows an exact method fits while sites are away.

Auto and LBFGS repeat a question until every member has answered it, so a short absence changes nothing.
After a longer one the sites that answer become the members. That is another objective, so the method starts
anew from its present model, as it does when a site is taken back.
"""

from collections.abc import Collection
from dataclasses import dataclass

MOST_REPEATS = 3
"""The rounds that one question may take."""
FEWEST_ROUNDS = 10
"""The rounds between a change of members and taking a site back, so that one that comes and goes cannot
keep the method at its start."""


@dataclass
class Membership:
    members: list[int]
    since: int = 0
    """The round of the last change."""
    repeats: int = 0
    """The rounds that the open question has taken."""

    def follow(self, answered: Collection[int], round: int, moved: bool, fitted: bool) -> bool:
        """Take note of a round, and say whether the members change.

        `moved` says that the question was settled, and `fitted` that the members' rows need no more rounds.
        """
        self.repeats = 0 if moved else self.repeats + 1
        returned = not set(answered) <= set(self.members)
        if self.repeats < MOST_REPEATS and not (returned and (fitted or round >= self.since + FEWEST_ROUNDS)):
            return False
        self.members, self.since, self.repeats = sorted(answered), round, 0
        return True
