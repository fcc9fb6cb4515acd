"""Union-find."""

from collections.abc import Hashable
from typing import Generic, TypeVar

Item = TypeVar("Item", bound=Hashable)


class DisjointSets(Generic[Item]):
    def __init__(self) -> None:
        self._parents: dict[Item, Item] = {}

    def find(self, item: Item) -> Item:
        parents = self._parents
        while (parent := parents.setdefault(item, item)) != item:
            parents[item] = item = parents[parent]
        return item

    def union(self, first: Item, *others: Item) -> None:
        """Join sets. The root of `first` stays the root."""
        root = self.find(first)
        for other in others:
            self._parents[self.find(other)] = root

    def sets(self) -> list[list[Item]]:
        members: dict[Item, list[Item]] = {}
        for item in self._parents:
            members.setdefault(self.find(item), []).append(item)
        return list(members.values())
