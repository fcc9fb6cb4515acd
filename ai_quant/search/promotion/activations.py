"""Promote the most sensitive ops from int8 activations to int16, or to float where XNNPACK must run them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ai_quant.base.deadline import Deadline
from ai_quant.litert.model.graph import INPUT, OUTPUT, Graph, Op
from ai_quant.litert.ops.kernel import Kernel
from ai_quant.litert.ops.table import OPS
from ai_quant.pipeline.build import Build
from ai_quant.pipeline.equalization.calibrated_graph import CalibratedGraph
from ai_quant.pipeline.job import Job
from ai_quant.pipeline.lowering.fused import lower_fused
from ai_quant.pipeline.params.plan import Plan
from ai_quant.pipeline.restructure.norm_matching import find_norms
from ai_quant.pipeline.restructure.row_norms import gain_ops
from ai_quant.recipes.config import static_config
from ai_quant.recipes.precisions import DYNAMIC_8, STATIC_8, STATIC_16, Precision
from ai_quant.recipes.rules import Recipe, Rule
from ai_quant.recipes.settings import BEST, EQUALIZATION_STEPS
from ai_quant.search.effort import without_reconstruction
from ai_quant.search.goals import LeastNoise, is_within
from ai_quant.search.loop import Trial, search
from ai_quant.search.op_groups import OpGroup, cut_into_op_groups, results_of
from ai_quant.search.problem import NOISE, Assignment, ConversionCost, Costs, Problem
from ai_quant.search.promotion.allocation import (
    ANY_NAME,
    MOST_GROUPS,
    SIZE_PRICE,
    TITLE,
    WIDE,
    planned,
    probe_groups,
    widening_rules,
)
from ai_quant.search.sensitivity import Probe

SHARES = VALUES, TENSORS = "int16_values", "int16_tensors"  # of all quantized activations
_AIM = 0.98  # of the share; conversions come in steps, so aiming at all of it would mostly pass it
_INT16_NORM = np.array([5, 13])  # its tensors that are as large as its input, and all, as `row_norms` writes it
_SHARE_ATTEMPTS = 5
_WHY_INT16 = "its activations are among the most sensitive"


def int16_shares(graph: Graph) -> np.ndarray:
    """Return the share of int16 among the values of all quantized activations, and among those tensors."""
    activations = [tensor for tensor in graph.tensors.values() if tensor.is_quantized and not tensor.is_constant]
    amounts = np.array([(tensor.size, 1) for tensor in activations]).reshape(-1, 2)
    is_wide = np.array([tensor.dtype == "int16" for tensor in activations], bool)
    return amounts[is_wide].sum(0) / np.maximum(amounts.sum(0), 1)


def promote_activations(job: Job, recipe: Recipe, allowed: float) -> tuple[Recipe, Costs]:
    """Return the recipe with rules for the ops that it promotes, and their shares of the values and the tensors."""
    steps = without_reconstruction(_listed_steps(recipe))
    reference = planned(job, recipe, steps)
    graph = reference.plan.graph
    plain = planned(job, recipe, ())
    norms = _norm_origins(plain, graph)
    hosts = _swish_hosts(plain.plan.graph)
    keys = {**hosts, **norms}
    groups = cut_into_op_groups(graph, MOST_GROUPS, together=lambda op: keys.get(op.origin, op.origin))
    problem = _activation_problem(job, recipe, reference.plan, groups, norms)

    def widened(rule: Rule) -> Precision:
        if recipe.settings.target.all_delegated:
            return DYNAMIC_8
        config = replace(rule.op_config, activation_tensor_config=static_config(16).activations)
        return Precision(TITLE, config, rule.algorithm_key, STATIC_8)

    def try_out(assignment: Assignment) -> Trial[Recipe]:
        ops = [op for group, choice in zip(groups, assignment, strict=True) if choice == WIDE for op in group.members]
        origins = [origin for op in ops for origin in norms.get(op.origin, (op.origin,))]
        rules = widening_rules(job, reference, origins, widened, _WHY_INT16)
        if any(op.kind == OUTPUT for op in ops):
            rules.append(STATIC_16.rule(ANY_NAME, OUTPUT, TITLE, _WHY_INT16))
        promoted = replace(recipe, rules=(*recipe.rules, *rules))
        shares = problem.cost(assignment)[: len(SHARES)]
        if not recipe.settings.target.all_delegated:  # the problem only estimates the conversions
            shares = int16_shares(lower_fused(planned(job, promoted, steps[:1]).plan))
        return Trial(assignment, promoted, dict(zip(SHARES, shares.tolist(), strict=True)))

    limits = dict.fromkeys(SHARES, allowed)
    goal = LeastNoise(dict.fromkeys(SHARES, _AIM * allowed), {VALUES: SIZE_PRICE}, fits=2)
    tried, _ = search(problem, goal, try_out, _SHARE_ATTEMPTS, Deadline())
    fitting = (trial for trial in tried if is_within(trial, limits))
    best = min(fitting, key=lambda trial: problem.total(trial.assignment, NOISE).sum(), default=None)
    return (best.made, best.costs) if best else (recipe, dict.fromkeys(SHARES, 0.0))


def _norm_origins(plain: Build, restructured: Graph) -> dict[int, tuple[int, ...]]:
    """Return, for each op of the file that is part of a norm, all ops of that norm. They share one precision.

    A norm that has two stages in int8 already is left out, as its form does not depend on their precisions.
    """
    staged = {op.origin for op in restructured.ops("MUL") if gain_ops(restructured, op)}
    origins: dict[int, tuple[int, ...]] = {}
    for norm in find_norms(CalibratedGraph(plain.plan.graph, plain.prepared.rules, plain.prepared.observed.ranges, {})):
        if norm.root.origin not in staged:
            own = tuple(op.origin for op in norm.ops)
            origins |= dict.fromkeys(own, own)
    return origins


def _swish_hosts(graph: Graph) -> dict[int, int]:
    """Return, for each HARD_SWISH of the file, the op before it. Only with that op can it become int16."""
    return {op.origin: graph.producers.get(op.inputs[0], op).origin for op in graph.ops("HARD_SWISH")}


def _activation_problem(
    job: Job, recipe: Recipe, plan: Plan, groups: Sequence[OpGroup], norms: Mapping[int, tuple[int, ...]]
) -> Problem:
    """Return the choice between int8 and int16 for each group."""
    graph = plan.graph
    group_of = {op.id: index for index, group in enumerate(groups) for op in group.members}
    total = np.maximum(sum(_amounts(graph, op) for op in graph.ops(virtual=True)), 1)
    noises = probe_groups(job, recipe, plan, groups, [Probe(index, None) for index in range(len(groups))])
    costs = np.zeros((len(groups), 2, len(SHARES)))
    is_allowed = np.ones((len(groups), 2), bool)
    conversions = []
    roundings: dict[tuple[int, ...], np.ndarray] = {}
    for index, group in enumerate(groups):
        plain = [op for op in group.members if op.origin not in norms]
        in_norm = [op for op in group.members if op.origin in norms]
        costs[index, WIDE] = sum(_amounts(graph, op) for op in plain) / total
        if in_norm:
            costs[index, WIDE] += _amounts(graph, in_norm[-1]) * _INT16_NORM / total
        is_allowed[index, WIDE] = all(_can_widen(recipe, plan, op) for op in plain)
        results = list(results_of(graph, group))
        around = tuple(sorted({index, *(group_of[op.id] for i in results for op in graph.consumers(i))}))
        largest = max((graph.tensors[i].size for i in results), default=0)
        converted = 0.5 * np.array([largest, 1]) / total  # one way of two gives int16
        conversions.append(ConversionCost(around, 0 * converted, converted))
        roundings[around] = roundings.get(around, 0) + noises[index]
    problem = Problem(SHARES, costs, is_allowed, np.array([True, False]), conversions)
    return problem.with_columns(NOISE, np.zeros((len(groups), 2, noises.shape[1])), roundings)


def _amounts(graph: Graph, op: Op) -> np.ndarray:
    """Return how many float values an op makes, and in how many tensors."""
    sizes = [graph.tensors[i].size for i in op.outputs if i in graph.tensors and graph.tensors[i].is_float]
    return np.array([sum(sizes), len(sizes)])


def _can_widen(recipe: Recipe, plan: Plan, op: Op) -> bool:
    """Tell whether the op can have int16 activations, or float ones if it must stay on XNNPACK."""
    target = recipe.settings.target
    if target.all_delegated:
        return not op.is_boundary
    if op.is_boundary:
        # Inputs stay as the recipe has them. But an int8 output may be unable to hold a small score at all.
        return op.kind != INPUT and plan.ops[op.id].kernel == "int8" and not recipe.settings.io
    has_kernel = plan.ops[op.id].kernel == "int8" and op.kind in OPS and "int16" in OPS[op.kind].versions
    return has_kernel and target.accepts(Kernel(op.kind, types=("int16",)))


def _listed_steps(recipe: Recipe) -> tuple[str, ...]:
    return EQUALIZATION_STEPS if recipe.settings.recovery == BEST else recipe.settings.steps
