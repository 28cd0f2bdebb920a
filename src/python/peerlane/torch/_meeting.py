"""How ranks exchange notes through a store that earlier jobs, rounds and groups have written to."""

import itertools
import json
import secrets
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from .. import Timeout


def peer(rank: int) -> str:
    """The name of that rank's runtime."""
    return f"rank{rank}"


class Meeting:
    """Each of `ranks` makes one, and then the same calls.

    No count of restarts is the same on all machines. So the first rank makes up a new prefix, and
    another rank trusts a prefix only once its own random mark has come back under it.
    """

    def __init__(
        self, store: dist.Store, rank: int, ranks: Sequence[int], timeout: timedelta
    ) -> None:
        self._base = dist.PrefixStore(f"peerlane/{ranks[0]}", store)
        self._rank, self._ranks, self._timeout = rank, ranks, timeout
        self._leads = rank == ranks[0]
        self._rounds = itertools.count()
        mark = secrets.token_hex(12)
        if self._leads:
            self._base.set("prefix", mark)
        self.store = dist.PrefixStore(mark, self._base)
        """After the first `gather`: one that only these processes have written to."""
        self._mark = mark

    def gather(self, own: Any, amend: Callable[[list[Any]], object] = len) -> list[Any]:
        """What each rank has passed, as JSON carries it, and as the first rank has amended it."""
        number, note = next(self._rounds), json.dumps([self._mark, own])
        if self._leads:
            self.store.set(f"{number}/{self._rank}", note)
            marked = list(map(json.loads, self.store.multi_get(self._wait_for_notes(number))))
            amend([each for _, each in marked])
            notes = json.dumps(marked).encode()
            self.store.set(str(number), notes.decode())
        elif number == 0:
            notes = self._find_prefix(note)
        else:
            self.store.set(f"{number}/{self._rank}", note)
            self._wait([str(number)], number)
            notes = self.store.get(str(number))
        return [each for _, each in json.loads(notes)]

    def end(self) -> None:
        """The first rank leaves last, since the store may end with it."""
        number = next(self._rounds)
        self.store.set(f"{number}/{self._rank}", "")
        if self._leads:
            self._wait_for_notes(number)

    def _find_prefix(self, note: str) -> bytes:
        start, prefix = time.monotonic(), None
        while True:
            if prefix is not None or self._base.check(["prefix"]):
                if (latest := self._base.get("prefix").decode()) != prefix:
                    prefix, is_stale = latest, False
                    self.store = dist.PrefixStore(prefix, self._base)
                    self.store.set(f"0/{self._rank}", note)
                if not is_stale and self.store.check(["0"]):
                    if self._mark.encode() in (notes := self.store.get("0")):
                        return notes
                    is_stale = True
            if (waited := time.monotonic() - start) > self._timeout.total_seconds():
                raise self._absence(0)
            time.sleep(min(max(waited / 8, len(self._ranks) / 4000), 0.5))

    def _wait_for_notes(self, number: int) -> list[str]:
        keys = [f"{number}/{rank}" for rank in self._ranks]
        self._wait(keys, number)
        return keys

    def _wait(self, keys: list[str], number: int) -> None:
        try:
            self.store.wait(keys, self._timeout)
        except dist.DistNetworkError:
            raise
        except RuntimeError as error:
            raise self._absence(number) from error

    def _absence(self, number: int) -> Timeout:
        absent = [rank for rank in self._ranks if not self.store.check([f"{number}/{rank}"])]
        if not absent or self._ranks[0] in absent:
            absent = [self._ranks[0]]  # Without it, nothing is known of the others.
        return Timeout(f"{', '.join(map(peer, absent))} did not join within {self._timeout}")
