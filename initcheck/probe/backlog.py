"""Small tensors that wait to be measured together.

Each of the model's ops empties the caches, and the calls just after it cost several times their arithmetic.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable

_MOST = 1 << 18  # values


class Backlog[Key: Hashable, Item]:
    def __init__(self, work: Callable[[Key, list[Item]], None]) -> None:
        """`work` gets the items of one key at a time."""
        self._work, self._values = work, 0
        self._items: dict[Key, list[Item]] = defaultdict(list)

    def add(self, key: Key, item: Item, values: int) -> None:
        self._items[key].append(item)
        self._values += values
        if self._values >= _MOST:
            self.work_off()

    def work_off(self) -> None:
        items, self._items, self._values = self._items, defaultdict(list), 0
        for key, alike in items.items():
            self._work(key, alike)
