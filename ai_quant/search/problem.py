"""Choosing a precision for each unit, as a problem of numbers alone.

Bytes, time and noise add up over the units. Neighbours depend on each other only through whether their activations
are int8: a tensor is rounded if any op at it is int8, and converted if some are and some are not. At given prices,
the cheapest choice is then a minimum cut.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ai_quant.search.mincut import SINK, SOURCE, Network

# A cost is a vector: bytes, seconds, and at each output the noise as a share of the signal.
BYTES, SECONDS, NOISE = 0, 1, slice(2, None)
Assignment = tuple[int, ...]  # the index of each unit's precision
_BISECTIONS = 14


@dataclass(frozen=True, eq=False)
class ConversionCost:
    units: tuple[int, ...]
    if_any: np.ndarray  # the cost if any of them is int8
    if_mixed: np.ndarray  # the further cost if not all are


@dataclass(frozen=True, eq=False)
class Problem:
    costs: np.ndarray  # by unit and precision
    is_allowed: np.ndarray  # likewise
    is_int8: np.ndarray  # by precision
    junctions: Sequence[ConversionCost]

    def prices(self, size: float = 0, seconds: float = 0, noise: np.ndarray | float = 0) -> np.ndarray:
        prices = np.zeros(self.costs.shape[2])
        prices[BYTES], prices[SECONDS], prices[NOISE] = size, seconds, noise
        return prices

    def uniform(self, precision: int) -> Assignment:
        """Units that cannot have it take the first that they can."""
        return tuple(np.where(self.is_allowed[:, precision], precision, self.is_allowed.argmax(1)).tolist())

    def without(self, is_barred: np.ndarray) -> "Problem":
        """`is_barred` is by unit and precision. A unit that would have no precision left keeps all that it has."""
        left = self.is_allowed & ~is_barred
        return replace(self, is_allowed=np.where(left.any(1, keepdims=True), left, self.is_allowed))

    def with_weight_noise(self, share: float) -> "Problem":
        return replace(self, costs=self.costs * self.prices(1, 1, share))

    def corrected(self, assignment: Assignment, noises: np.ndarray) -> "Problem":
        """With the noise at each output scaled, so that it is as measured for this assignment."""
        factors, predicted = np.ones(self.costs.shape[2]), self.cost(assignment)[NOISE]
        factors[NOISE] = np.clip(noises / np.maximum(predicted, 1e-10), 1e-3, 1e3)
        junctions = [replace(junction, if_any=junction.if_any * factors) for junction in self.junctions]
        return replace(self, costs=self.costs * factors, junctions=junctions)

    def cost(self, assignment: Assignment) -> np.ndarray:
        total = self.costs[np.arange(len(assignment)), assignment].sum(0)
        is_int8 = self.is_int8[list(assignment)].tolist()
        for junction in self.junctions:
            if any(states := [is_int8[unit] for unit in junction.units]):
                total += junction.if_any if all(states) else junction.if_any + junction.if_mixed
        return total

    def cheapest(self, prices: np.ndarray) -> Assignment:
        """Of equals, it takes int8 activations and the first precision."""
        priced = np.where(self.is_allowed, self.costs @ prices, np.inf)
        narrow, wide = (np.where(self.is_int8 == side, priced, np.inf) for side in (True, False))
        network = Network()
        nodes = [network.node() for _ in priced]
        for node, extra in zip(nodes, (narrow.min(1) - wide.min(1)).tolist(), strict=True):
            network.charge(node, SINK, extra)
            network.charge(SOURCE, node, -extra)
        for junction in self.junctions:
            # To be mixed is to have some int8 and some not, less a constant.
            mixed, any_narrow, any_wide = float(junction.if_mixed @ prices), network.node(), network.node()
            network.charge(any_narrow, SINK, float(junction.if_any @ prices) + mixed)
            network.charge(SOURCE, any_wide, mixed)
            for unit in junction.units:
                network.charge(nodes[unit], any_narrow)
                network.charge(any_wide, nodes[unit])
        is_wide = np.isin(nodes, list(network.sink_side()))
        return tuple(np.where(is_wide, wide.argmin(1), narrow.argmin(1)).tolist())

    def best_within(self, aim: np.ndarray, limited: np.ndarray, fits: Callable[[np.ndarray], bool]) -> Assignment:
        """The least cost at the prices `aim`, of those that fit, or else the nearest to fitting.

        A higher price on `limited` must bring costs nearer to fitting. Both prices should make costs of about 1.
        """
        if fits(self.cost(free := self.cheapest(aim + 1e-7 * limited))):
            return free
        low, high = -7.0, 7.0
        best = self.cheapest(aim + 10**high * limited)
        if not fits(self.cost(best)):
            return best
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            if fits(self.cost(found := self.cheapest(aim + 10**middle * limited))):
                best, high = found, middle
            else:
                low = middle
        # Prices cannot split a large unit, so the step that just fails to fit may lead to the better answer.
        over = self._repaired(self.cheapest(aim + 10**low * limited), aim, limited, fits)
        found_ones = [self._filled(start, aim, limited, fits) for start in (best, over) if start]
        return min(found_ones, key=lambda assignment: self.cost(assignment) @ aim)

    def _moves(self, assignment: Assignment) -> tuple[np.ndarray, np.ndarray]:
        """Each change of one unit's precision, as its unit and new precision, and what it does to the cost."""
        chosen = np.array(assignment)
        is_int8 = self.is_int8[chosen]
        flips = np.zeros_like(self.costs[:, 0])
        for junction in self.junctions:
            count, size = int(is_int8[list(junction.units)].sum()), len(junction.units)
            for unit in junction.units:
                after = count + (-1 if is_int8[unit] else 1)
                flips[unit] += ((after > 0) - (count > 0)) * junction.if_any
                flips[unit] += ((0 < after < size) - (0 < count < size)) * junction.if_mixed
        moves = np.argwhere(self.is_allowed)
        units, precisions = moves.T
        changes = self.costs[units, precisions] - self.costs[units, chosen[units]]
        return moves, changes + flips[units] * (self.is_int8[precisions] != is_int8[units])[:, None]

    def _filled(
        self, assignment: Assignment, aim: np.ndarray, limited: np.ndarray, fits: Callable[[np.ndarray], bool]
    ) -> Assignment:
        """Spend what is left of the limit, on the moves that give most for it."""
        for _ in range(2 * len(assignment)):
            cost, (moves, changes) = self.cost(assignment), self._moves(assignment)
            gains = -changes @ aim
            order = np.argsort(-gains / np.maximum(changes @ limited, 1e-12), kind="stable")
            worthwhile = (i for i in order if gains[i] > 1e-6 * (cost @ aim) and fits(cost + changes[i]))
            if (index := next(worthwhile, None)) is None:
                break
            assignment = _moved(assignment, *moves[index].tolist())
        return assignment

    def _repaired(
        self, assignment: Assignment, aim: np.ndarray, limited: np.ndarray, fits: Callable[[np.ndarray], bool]
    ) -> Assignment | None:
        """Come within the limit by the small moves that lose least."""
        for _ in range(2 * len(assignment)):
            if fits(cost := self.cost(assignment)):
                return assignment
            moves, changes = self._moves(assignment)
            savings, losses = -changes @ limited, changes @ aim
            if not (useful := np.flatnonzero(savings > 1e-12).tolist()):
                break
            enough = {i for i in useful if fits(cost + changes[i])}
            index = min(useful, key=lambda i: (i in enough, losses[i] if i in enough else losses[i] / savings[i]))
            if enough and losses[last := min(sorted(enough), key=losses.__getitem__)] <= losses[index]:
                index = last
            assignment = _moved(assignment, *moves[index].tolist())
        return None


def _moved(assignment: Assignment, unit: int, precision: int) -> Assignment:
    return (*assignment[:unit], precision, *assignment[unit + 1 :])
