"""The cheapest way to split the nodes of a network in two, by Dinic's algorithm."""

import math

SOURCE = 0
SINK = 1


class Network:
    """A flow network, which starts with only the source and the sink."""

    def __init__(self) -> None:
        self._edges: list[list[int]] = [[], []]  # by node. Edge `e ^ 1` is the reverse of `e`.
        self._heads: list[int] = []
        self._room: list[float] = []

    def node(self) -> int:
        self._edges.append([])
        return len(self._edges) - 1

    def charge(self, first: int, second: int, cost: float = math.inf) -> None:
        """Add a cost to every split that has `first` with the source and `second` with the sink."""
        if cost > 0:
            for tail, head, room in ((first, second, cost), (second, first, 0.0)):
                self._edges[tail].append(len(self._heads))
                self._heads.append(head)
                self._room.append(room)

    def sink_side(self) -> set[int]:
        """Return the fewest nodes that a cheapest split leaves with the sink. Some split must have a finite cost."""
        distances = self._distances()
        while SOURCE in distances:
            untried = [list(edges) for edges in self._edges]
            while self._push(distances, untried):
                pass
            distances = self._distances()
        return set(distances)

    def _distances(self) -> dict[int, int]:
        """Return each node's distance to the sink, along edges that have room."""
        distances = {SINK: 0}
        queue = [SINK]
        for node in queue:
            for edge in self._edges[node]:
                tail = self._heads[edge]
                if self._room[edge ^ 1] > 0 and tail not in distances:
                    distances[tail] = distances[node] + 1
                    queue.append(tail)
        return distances

    def _push(self, distances: dict[int, int], untried: list[list[int]]) -> bool:
        """Fill one shortest path, if one is left."""
        heads = self._heads
        room = self._room
        path: list[int] = []
        node = SOURCE
        while node != SINK:
            edges = untried[node]
            while edges and not (room[edges[-1]] > 0 and distances.get(heads[edges[-1]]) == distances[node] - 1):
                edges.pop()
            if edges:
                path.append(edges[-1])
                node = heads[edges[-1]]
            elif path:
                node = heads[path.pop() ^ 1]
                untried[node].pop()
            else:
                return False
        flow = min(room[edge] for edge in path)
        for edge in path:
            room[edge] -= flow
            room[edge ^ 1] += flow
        return True
