"""Whose request is next among those that wait under one key. It does no I/O."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Generic, TypeVar

T = TypeVar("T")
Person = str | None


class Turns(Generic[T]):
    """People with no request open go first, and the others in rotation. Each person's go oldest first."""

    def __init__(self) -> None:
        self._waiting: dict[Person, OrderedDict[T, None]] = {}
        # Each person who waits is in one of these three. The values say whether they have a request open.
        self._idle: OrderedDict[Person, bool] = OrderedDict()
        self._busy: OrderedDict[Person, bool] = OrderedDict()
        self._skipped: dict[Person, bool] = {}

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def __iter__(self) -> Iterator[T]:
        return (item for items in self._waiting.values() for item in items)

    @property
    def first(self) -> T | None:
        people = self._idle or self._busy
        return next(iter(self._waiting[next(iter(people))])) if people else None

    def add(self, person: Person, item: T, *, is_busy: bool) -> None:
        if person not in self._waiting:
            self._waiting[person] = OrderedDict()
            self._line_up(person, is_busy)
        self._waiting[person][item] = None

    def remove(self, person: Person, item: T) -> bool:
        """Takes the item out, and says whether it was waiting."""
        if item not in (items := self._waiting.get(person, OrderedDict())):
            return False
        del items[item]
        if not items:
            del self._waiting[person]
            self._take_out(person)
        return True

    def opened(self, person: Person) -> None:
        """Notes that the person has had a turn, which sends them to the back."""
        if person in self._waiting:
            self._take_out(person)
            self._line_up(person, True)

    def closed(self, person: Person, *, is_busy: bool) -> None:
        """Notes that one of the person's requests has ended."""
        if person in self._skipped or (not is_busy and person in self._busy):
            self._take_out(person)
            self._line_up(person, is_busy)

    def skip(self, person: Person) -> None:
        """Lets the others pass, until a request of this person ends or `stop_skipping` is called."""
        self._skipped[person] = self._take_out(person)

    def stop_skipping(self) -> None:
        skipped, self._skipped = self._skipped, {}
        for person, is_busy in skipped.items():
            self._line_up(person, is_busy)

    def newest_of_heaviest(self, rival: Person) -> Iterator[T]:
        """The items of the person with the most, newest first. None if `rival` would have as many."""
        heaviest = max(self._waiting.values(), key=len)
        return reversed(heaviest) if len(heaviest) > len(self._waiting.get(rival, ())) + 1 else iter(())

    def _line_up(self, person: Person, is_busy: bool) -> None:
        (self._busy if is_busy else self._idle)[person] = is_busy

    def _take_out(self, person: Person) -> bool:
        """Returns whether the person has a request open."""
        return next(each for each in (self._idle, self._busy, self._skipped) if person in each).pop(person)
