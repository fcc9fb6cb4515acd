"""Choosing a precision for each group, as a problem of numbers alone.

Bytes, time and noise add up over the groups. Neighbours depend on each other only through whether their activations
are int8: a tensor is rounded if any op at it is int8, and converted if some are and some are not. At given prices,
the cheapest choice is then a minimum cut.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ai_quant.search.mincut import SINK, SOURCE, Network

# A cost is a vector: bytes, seconds, and at each output the noise as a share of the signal.
BYTES = 0
SECONDS = 1
NOISE = slice(2, None)
Assignment = tuple[int, ...]  # the index of each group's precision
_BISECTIONS = 14  # over 14 decades of price, which leaves steps of 0.2%


@dataclass(frozen=True, eq=False)
class ConversionCost:
    """The cost of a tensor between groups: of rounding it, and of converting it between int8 and float."""

    groups: tuple[int, ...]
    if_any: np.ndarray  # the cost if any of them is int8
    if_mixed: np.ndarray  # the further cost if not all are


@dataclass(frozen=True, eq=False)
class Problem:
    """The table of costs that the solver sees. Prices turn a vector of costs into one number."""

    costs: np.ndarray  # by group and precision
    is_allowed: np.ndarray  # likewise
    is_int8: np.ndarray  # by precision
    conversions: Sequence[ConversionCost]

    def prices(self, size: float = 0, seconds: float = 0, noise: np.ndarray | float = 0) -> np.ndarray:
        prices = np.zeros(self.costs.shape[2])
        prices[BYTES] = size
        prices[SECONDS] = seconds
        prices[NOISE] = noise
        return prices

    def uniform(self, precision: int) -> Assignment:
        """Return the assignment with one precision throughout. A group that cannot have it takes its first."""
        return tuple(np.where(self.is_allowed[:, precision], precision, self.is_allowed.argmax(1)).tolist())

    def without(self, is_barred: np.ndarray) -> "Problem":
        """Return the problem without the barred choices. A group that would have none left keeps all that it has."""
        left = self.is_allowed & ~is_barred
        return replace(self, is_allowed=np.where(left.any(1, keepdims=True), left, self.is_allowed))

    def with_weight_noise(self, share: float) -> "Problem":
        return replace(self, costs=self.costs * self.prices(1, 1, share))

    def corrected(self, assignment: Assignment, noises: np.ndarray) -> "Problem":
        """Return the problem with each output's noise scaled, so that it is as measured for this assignment."""
        factors = np.ones(self.costs.shape[2])
        predicted = self.cost(assignment)[NOISE]
        factors[NOISE] = np.clip(noises / np.maximum(predicted, 1e-10), 1e-3, 1e3)
        conversions = [replace(conversion, if_any=conversion.if_any * factors) for conversion in self.conversions]
        return replace(self, costs=self.costs * factors, conversions=conversions)

    def cost(self, assignment: Assignment) -> np.ndarray:
        total = self.costs[np.arange(len(assignment)), assignment].sum(0)
        is_int8 = self.is_int8[list(assignment)].tolist()
        for conversion in self.conversions:
            states = [is_int8[group] for group in conversion.groups]
            if any(states):
                total += conversion.if_any if all(states) else conversion.if_any + conversion.if_mixed
        return total

    def cheapest(self, prices: np.ndarray) -> Assignment:
        """Return the cheapest assignment. Of equals, it takes int8 activations and the first precision."""
        priced = np.where(self.is_allowed, self.costs @ prices, np.inf)
        narrow, wide = (np.where(self.is_int8 == side, priced, np.inf) for side in (True, False))
        network = Network()
        nodes = [network.node() for _ in priced]
        for node, extra in zip(nodes, (narrow.min(1) - wide.min(1)).tolist(), strict=True):
            network.charge(node, SINK, extra)
            network.charge(SOURCE, node, -extra)
        for conversion in self.conversions:
            # To be mixed is to have some int8 and some not, less a constant.
            mixed = float(conversion.if_mixed @ prices)
            any_narrow = network.node()
            any_wide = network.node()
            network.charge(any_narrow, SINK, float(conversion.if_any @ prices) + mixed)
            network.charge(SOURCE, any_wide, mixed)
            for group in conversion.groups:
                network.charge(nodes[group], any_narrow)
                network.charge(any_wide, nodes[group])
        is_wide = np.isin(nodes, list(network.sink_side()))
        return tuple(np.where(is_wide, wide.argmin(1), narrow.argmin(1)).tolist())

    def best_within(self, aim: np.ndarray, limited: np.ndarray, fits: Callable[[np.ndarray], bool]) -> Assignment:
        """Return the cheapest assignment at the prices `aim`, of those that fit, or else the nearest to fitting.

        A higher price on `limited` must bring costs nearer to fitting. Both prices should make costs of about 1.
        """
        free = self.cheapest(aim + 1e-7 * limited)
        if fits(self.cost(free)):
            return free
        low, high = -7.0, 7.0  # the logarithm of the price
        best = self.cheapest(aim + 10**high * limited)
        if not fits(self.cost(best)):
            return best
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            found = self.cheapest(aim + 10**middle * limited)
            if fits(self.cost(found)):
                best = found
                high = middle
            else:
                low = middle
        # Prices cannot split a large group, so the step that just fails to fit may lead to the better answer.
        over = self._repaired(self.cheapest(aim + 10**low * limited), aim, limited, fits)
        found_ones = [self._filled(start, aim, limited, fits) for start in (best, over) if start]
        return min(found_ones, key=lambda assignment: self.cost(assignment) @ aim)

    def _moves(self, assignment: Assignment) -> tuple[np.ndarray, np.ndarray]:
        """Return each change of one group's precision, as its group and new precision, and what it does to the cost."""
        chosen = np.array(assignment)
        is_int8 = self.is_int8[chosen]
        flips = np.zeros_like(self.costs[:, 0])
        for conversion in self.conversions:
            count = int(is_int8[list(conversion.groups)].sum())
            size = len(conversion.groups)
            for group in conversion.groups:
                after = count + (-1 if is_int8[group] else 1)
                flips[group] += ((after > 0) - (count > 0)) * conversion.if_any
                flips[group] += ((0 < after < size) - (0 < count < size)) * conversion.if_mixed
        moves = np.argwhere(self.is_allowed)
        groups, precisions = moves.T
        changes = self.costs[groups, precisions] - self.costs[groups, chosen[groups]]
        return moves, changes + flips[groups] * (self.is_int8[precisions] != is_int8[groups])[:, None]

    def _filled(
        self, assignment: Assignment, aim: np.ndarray, limited: np.ndarray, fits: Callable[[np.ndarray], bool]
    ) -> Assignment:
        """Spend what is left of the limit, on the moves that give most for it."""
        for _ in range(2 * len(assignment)):
            cost = self.cost(assignment)
            moves, changes = self._moves(assignment)
            gains = -changes @ aim
            order = np.argsort(-gains / np.maximum(changes @ limited, 1e-12), kind="stable")
            worthwhile = (i for i in order if gains[i] > 1e-6 * (cost @ aim) and fits(cost + changes[i]))
            index = next(worthwhile, None)
            if index is None:
                break
            assignment = _moved(assignment, *moves[index].tolist())
        return assignment

    def _repaired(
        self, assignment: Assignment, aim: np.ndarray, limited: np.ndarray, fits: Callable[[np.ndarray], bool]
    ) -> Assignment | None:
        """Come within the limit by the small moves that lose least."""
        for _ in range(2 * len(assignment)):
            cost = self.cost(assignment)
            if fits(cost):
                return assignment
            moves, changes = self._moves(assignment)
            savings = -changes @ limited
            losses = changes @ aim
            useful = np.flatnonzero(savings > 1e-12).tolist()
            if not useful:
                break
            enough = {i for i in useful if fits(cost + changes[i])}
            # Take the most efficient partial move, unless one that is enough by itself loses no more.
            partial = min((i for i in useful if i not in enough), key=lambda i: losses[i] / savings[i], default=None)
            final = min(sorted(enough), key=losses.__getitem__, default=None)
            index = min((i for i in (final, partial) if i is not None), key=losses.__getitem__)
            assignment = _moved(assignment, *moves[index].tolist())
        return None


def _moved(assignment: Assignment, group: int, precision: int) -> Assignment:
    return (*assignment[:group], precision, *assignment[group + 1 :])
