"""Keep items in disjoint sets, with union-find."""

from collections.abc import Hashable
from typing import Generic, TypeVar

Item = TypeVar("Item", bound=Hashable)


class DisjointSets(Generic[Item]):
    """Items in sets that can be joined. An item that was never named is in a set of its own."""

    def __init__(self) -> None:
        self._parents: dict[Item, Item] = {}

    def find(self, item: Item) -> Item:
        """Return the root of the set that holds `item`."""
        parents = self._parents
        parent = parents.setdefault(item, item)
        while parent != item:
            grandparent = parents[parent]
            parents[item] = grandparent  # which halves the path for the next search
            item = grandparent
            parent = parents[item]
        return item

    def union(self, first: Item, *others: Item) -> None:
        """Join sets. The root of `first` stays the root."""
        root = self.find(first)
        for other in others:
            self._parents[self.find(other)] = root

    def sets(self) -> list[list[Item]]:
        """Return the members of each set, in the order in which they were first named."""
        members: dict[Item, list[Item]] = {}
        for item in self._parents:
            members.setdefault(self.find(item), []).append(item)
        return list(members.values())
