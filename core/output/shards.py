"""One machine's share of a job."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from ..errors import InputError

Item = TypeVar("Item")


@dataclass(frozen=True)
class Shard:
    number: int = 1  # from 1
    count: int = 1

    @classmethod
    def parse(cls, text: str) -> "Shard":
        match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text)
        if not match or not 1 <= int(match[1]) <= int(match[2]):
            raise InputError(f"--shard {text}: should be I/N with I from 1 to N, such as 2/8")
        return cls(int(match[1]), int(match[2]))

    @property
    def is_whole(self) -> bool:
        return self.count == 1

    @property
    def tag(self) -> str:
        """Sets the names of its ledger, lock and unfinished files apart from the other shards'."""
        return "" if self.is_whole else f".{self.number}-of-{self.count}"

    def is_siblings(self, name: str) -> bool:
        """Whether a file has the tag of another shard, which may be at work beside this one."""
        match = re.search(rf"\.([0-9]+)-of-{self.count}(\.jsonl)?$", name)
        return match is not None and int(match[1]) != self.number

    def of(self, items: Sequence[Item]) -> Sequence[Item]:
        return items[self.number - 1 :: self.count]


WHOLE = Shard()
