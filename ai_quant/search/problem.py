"""Choosing a precision for each group, as a problem of numbers alone.

Each cost, such as bytes, time or noise, adds up over the groups. Neighbours depend on each other only through whether
their activations are int8: a tensor is rounded if any op at it is int8, and converted if some are and some are not. At
given prices, the cheapest choice is then a minimum cut.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ai_quant.search.mincut import SINK, SOURCE, Network

# The names of costs. Noise has a column for each output, and is a share of its signal. RAM is a peak: it has a column
# for each moment of a run that may hold most, so a limit on it bounds them all.
BYTES = "bytes"
SECONDS = "seconds"
RAM = "ram"
NOISE = "noise"
Costs = Mapping[str, float | np.ndarray]  # by name: prices, limits or measured values
Assignment = tuple[int, ...]  # the index of each group's precision
_BISECTIONS = 14  # over 14 decades of price, which leaves steps of 0.2%
_PRICE_RISES = 8  # of the limits that are still passed


@dataclass(frozen=True, eq=False)
class ConversionCost:
    """The cost of a tensor between groups: of rounding it, and of converting it between int8 and float."""

    groups: tuple[int, ...]
    if_any: np.ndarray  # the cost if any of them is int8
    if_mixed: np.ndarray  # the further cost if not all are


@dataclass(frozen=True, eq=False)
class Problem:
    """The table of costs that the solver sees. Prices turn a vector of costs into one number."""

    names: tuple[str, ...]  # of the columns
    costs: np.ndarray  # by group, precision and column
    is_allowed: np.ndarray  # by group and precision
    is_int8: np.ndarray  # by precision
    conversions: Sequence[ConversionCost] = ()
    fixed: np.ndarray | float = 0.0  # what every assignment costs beside its groups

    def columns(self, name: str) -> np.ndarray:
        return np.array([own == name for own in self.names], bool)

    def vector(self, values: Costs, default: float = 0.0) -> np.ndarray:
        """Return a value for each column."""
        vector = np.full(len(self.names), float(default))
        for name, value in values.items():
            vector[self.columns(name)] = value
        return vector

    def total(self, assignment: Assignment, name: str) -> np.ndarray:
        return self.cost(assignment)[self.columns(name)]

    def is_within(self, assignment: Assignment, limits: Costs) -> bool:
        return bool((self.cost(assignment) <= self.vector(limits, np.inf)).all())

    def with_columns(self, name: str, costs: np.ndarray, if_any: Mapping[tuple[int, ...], np.ndarray]) -> "Problem":
        """Return the problem with more columns. `if_any` has their costs where any of some groups is int8."""
        count = costs.shape[2]
        known = {conversion.groups: conversion for conversion in _merged(self.conversions)}
        nothing = np.zeros(len(self.names))
        conversions = []
        for groups in {**known, **if_any}:
            old = known.get(groups) or ConversionCost(groups, nothing, nothing)
            extended = np.append(old.if_any, if_any.get(groups, np.zeros(count)))
            conversions.append(ConversionCost(groups, extended, np.pad(old.if_mixed, (0, count))))
        joined = np.concatenate([self.costs, costs], 2)
        fixed = np.pad(nothing + self.fixed, (0, count))
        return replace(self, names=(*self.names, *[name] * count), costs=joined, conversions=conversions, fixed=fixed)

    def uniform(self, precision: int) -> Assignment:
        """Return the assignment with one precision throughout. A group that cannot have it takes its first."""
        return tuple(np.where(self.is_allowed[:, precision], precision, self.is_allowed.argmax(1)).tolist())

    def without(self, is_barred: np.ndarray) -> "Problem":
        """Return the problem without the barred choices. A group that would have none left keeps all that it has."""
        left = self.is_allowed & ~is_barred
        return replace(self, is_allowed=np.where(left.any(1, keepdims=True), left, self.is_allowed))

    def with_weight_noise(self, share: float) -> "Problem":
        return replace(self, costs=self.costs * self.vector({NOISE: share}, 1))

    def corrected(self, assignment: Assignment, measured: Costs) -> "Problem":
        """Return the problem in which the assignment costs what was measured. Noise is scaled, and the rest shifted."""
        predicted = self.cost(assignment)
        actual = self.vector(measured, np.nan)
        if (moments := self.columns(RAM)).any():
            predicted[moments] = predicted[moments].max()
        is_scaled = self.columns(NOISE) & ~np.isnan(actual)
        factors = np.where(is_scaled, np.clip(actual / np.maximum(predicted, 1e-10), 1e-3, 1e6), 1)
        fixed = self.fixed + np.where(is_scaled, 0, np.nan_to_num(actual - predicted))
        return replace(self._times(factors), fixed=fixed)

    def scaled(self, factors: Costs) -> "Problem":
        return self._times(self.vector(factors, 1))

    def _times(self, factors: np.ndarray) -> "Problem":
        conversions = [
            ConversionCost(own.groups, own.if_any * factors, own.if_mixed * factors) for own in self.conversions
        ]
        return replace(self, costs=self.costs * factors, conversions=conversions)

    def cost(self, assignment: Assignment) -> np.ndarray:
        total = self.costs[np.arange(len(assignment)), assignment].sum(0) + self.fixed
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

    def minimize(self, prices: Costs, limits: Costs) -> Assignment:
        """Return the cheapest assignment within the limits, or else one near them. Prices should make costs of about 1.

        A limit gets a price only once it is passed, and a higher one for as long as it is.
        """
        aim = self.vector(prices)
        bounds = self.vector(limits, np.inf)
        shares = 1 / np.maximum(bounds, 1e-30)
        weights = np.zeros(len(bounds))
        found = [self.cheapest(aim + 1e-7 * shares)]
        for _ in range(_PRICE_RISES):
            is_passed = self.cost(found[-1]) > bounds
            if not is_passed.any() or (weights.any() and np.array_equal(is_passed, weights > 0)):
                break
            weights[is_passed] = np.maximum(4 * weights[is_passed], 1)
            priced = np.where(weights > 0, bounds, np.inf)
            found.append(self._best_within(aim, weights * shares, partial(_fits, priced)))
        return min(found, key=lambda assignment: np.maximum(self.cost(assignment) * shares - 1, 0).sum())

    def _best_within(self, aim: np.ndarray, limited: np.ndarray, fits: Callable[[np.ndarray], bool]) -> Assignment:
        """Return the cheapest assignment at the prices `aim`, of those that fit, or else the nearest to fitting.

        A higher price on `limited` must bring costs nearer to fitting. Both prices should make costs of about 1.
        """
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


def _fits(bounds: np.ndarray, cost: np.ndarray) -> bool:
    return bool((cost <= bounds).all())


def _merged(conversions: Sequence[ConversionCost]) -> list[ConversionCost]:
    """Add up the costs that lie between the same groups."""
    by_groups: dict[tuple[int, ...], ConversionCost] = {}
    for new in conversions:
        old = by_groups.get(new.groups)
        by_groups[new.groups] = (
            ConversionCost(new.groups, old.if_any + new.if_any, old.if_mixed + new.if_mixed) if old else new
        )
    return list(by_groups.values())


def _moved(assignment: Assignment, group: int, precision: int) -> Assignment:
    return (*assignment[:group], precision, *assignment[group + 1 :])
