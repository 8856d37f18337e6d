"""Which of several live iterators moves the position."""

from typing import Any
from weakref import ref


class Ticket:
    """An iterator holds one for as long as it may yield."""


class Precedence:
    def __init__(self) -> None:
        self._tickets: list[ref[Ticket]] = []

    def __reduce__(self) -> Any:
        # A copy has none of the original's iterators.
        return type(self), ()

    def join(self) -> Ticket:
        ticket = Ticket()
        self._tickets = [*(one for one in self._tickets if one()), ref(ticket)]
        return ticket

    def is_oldest(self, ticket: Ticket) -> bool:
        return next(alive for one in self._tickets if (alive := one())) is ticket
