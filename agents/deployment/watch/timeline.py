"""Where a watch stands among its episodes, and how long it waits for each."""

from dataclasses import dataclass

# These four are choices. A longer wait makes a false alarm from slow episodes less likely, but it
# delays the alarm for a policy whose episodes crash, and keeps more of them in the record.
# The patience is kept at this multiple of the longest delay seen, since a longer one may follow.
_ROOM_FOR_DELAYS = 2
# Until a first report, slow episodes cannot be told from lost ones, so it waits this much longer.
_FIRST_WAIT = 10
# Finding an episode lost means going over all that began after it. Doing so only this many times
# in a patience keeps the cost for each episode constant, however long the patience is.
_SWEEPS = 16
# A ticket is given up after this many times the patience that was asked for.
_KEPT_FOR = 100


@dataclass
class Timeline:
    """The numbering of a watch's episodes, and which of them are overdue.

    Episodes are numbered in the order in which they began, across periods and policies. A delay is
    the number of episodes that began while one ran, and the patience is the longest delay that is
    waited for. The methods take `asked`, the patience that the user asked for. The field names are
    keys of the stored form.

    Attributes:
        next: The number of the next episode.
        counted_from: Earlier episodes ran under another policy or other terms, and do not count.
        origin: A period begins at this number, and at every period's length after it.
        overdue: Unreported episodes before this number count as the worst.
        oldest_block: The index of the first block that is still stored.
        given_up: One more than the number of the last episode whose ticket was removed.
        longest_delay: The longest that an episode has taken to report; None before any report.
        lowest_return: The return that a lost episode counts as.
        policy: The fingerprint of the policy that is watched, if it is known.
    """

    next: int = 0
    counted_from: int = 0
    origin: int = 0
    overdue: int = 0
    oldest_block: int = 0
    given_up: int = 0
    longest_delay: int | None = None
    lowest_return: float = 0.0
    policy: str | None = None

    def restart_at(self, number: int) -> None:
        """Count only the episodes from this number on. The next episode gets the number."""
        self.next = number
        self.counted_from = number
        self.origin = number
        self.overdue = number

    def note_report(self, number: int) -> None:
        """Note the delay of an episode that has just reported."""
        self.longest_delay = max(self.longest_delay or 0, self.next - number - 1)

    def patience(self, asked: int) -> int:
        """Return how many later episodes may begin before an unreported one counts as the worst."""
        if self.longest_delay is None:
            return _FIRST_WAIT * asked
        return max(asked, _ROOM_FOR_DELAYS * self.longest_delay)

    def move_overdue(self, asked: int) -> range:
        """Bring `overdue` up to date, and return the numbers between its old and its new value.

        It moves back if the patience has grown.
        """
        patience = self.patience(asked)
        before = self.overdue
        target = max(self.next - patience, self.counted_from)
        if target < before or target >= before + patience // _SWEEPS:
            self.overdue = target
        return range(min(before, self.overdue), max(before, self.overdue))

    def should_give_up(self, number: int, asked: int) -> bool:
        """Return whether an unreported episode has been waited for so long that it is removed."""
        kept_for = max(_KEPT_FOR * asked, _ROOM_FOR_DELAYS * self.patience(asked))
        return self.next - number > kept_for

    def period_starts(self, numbers: range, length: int) -> range:
        """Return the places among these episodes at which a period of the given length begins."""
        return range((self.origin - numbers.start) % length, len(numbers), length)
