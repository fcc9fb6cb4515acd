"""Promote the most sensitive layers of under 8 bits to 8."""

from dataclasses import replace

import numpy as np

from ai_quant.litert.model.graph import Graph, Op
from ai_quant.pipeline import build as pipeline
from ai_quant.pipeline.build import Build
from ai_quant.pipeline.job import Job
from ai_quant.pipeline.lowering.fused import lower_fused
from ai_quant.pipeline.params.plan import Plan
from ai_quant.recipes.config import Mode, weight_only_config
from ai_quant.recipes.precisions import STATIC_8, Precision
from ai_quant.recipes.rules import Recipe, Rule, RuleMatch
from ai_quant.search.goals import LeastNoise
from ai_quant.search.op_groups import cut_into_op_groups, has_weights
from ai_quant.search.problem import NOISE, Problem
from ai_quant.search.promotion.allocation import (
    MOST_GROUPS,
    NARROW,
    SIZE_PRICE,
    TITLE,
    WIDE,
    planned,
    probe_groups,
    widening_rules,
)
from ai_quant.search.sensitivity import Probe

_INT8_WEIGHTS = "int8_weights"  # as a share of the narrow ones


def promote_weights(job: Job, recipe: Recipe, allowed: float) -> tuple[Recipe, float]:
    """Return the recipe with rules for the layers that it promotes, and their share of the narrow weights."""
    reference = planned(job, recipe, ())
    plan = reference.plan
    groups = cut_into_op_groups(plan.graph, MOST_GROUPS)
    narrow = [[op for op in group.members if _narrow_weights(plan, op)] for group in groups]
    counts = np.array([sum(_narrow_weights(plan, op) for op in ops) for ops in narrow])
    if not counts.any():
        return recipe, 0.0
    rounded = _with_weights_alone(job, reference)
    probed = np.flatnonzero(counts).tolist()
    noises = probe_groups(job, recipe, plan, groups, [Probe(index, rounded) for index in probed])
    sizes = np.zeros((len(groups), 2, 1))
    sizes[:, WIDE, 0] = counts / counts.sum()
    costs = np.zeros((len(groups), 2, noises.shape[1]))
    costs[probed, NARROW] = noises
    is_allowed = np.stack([np.ones(len(groups), bool), counts > 0], 1)
    problem = Problem((_INT8_WEIGHTS,), sizes, is_allowed, np.array([True, False])).with_columns(NOISE, costs, {})
    # The shares are exact, so no trial has anything to correct.
    assignment = LeastNoise({_INT8_WEIGHTS: allowed}, {_INT8_WEIGHTS: SIZE_PRICE}).solve(problem, ())

    def widened(rule: Rule) -> Precision:
        config = replace(rule.op_config, weight_tensor_config=replace(rule.op_config.weights, num_bits=8))
        return Precision(TITLE, config, rule.algorithm_key, STATIC_8)

    origins = [op.origin for ops, choice in zip(narrow, assignment, strict=True) if choice == WIDE for op in ops]
    rules = widening_rules(job, reference, origins, widened, "its weights are among the most sensitive")
    return replace(recipe, rules=(*recipe.rules, *rules)), float(problem.total(assignment, _INT8_WEIGHTS).sum())


def _narrow_weights(plan: Plan, op: Op) -> int:
    """Return how many of an op's weights have fewer than 8 bits."""
    op_plan = plan.ops[op.id]
    encodings = (op_plan.encodings[slot] for slot in op_plan.formats if slot in op_plan.encodings)
    return sum(encoding.data.size for encoding in encodings if encoding.data and encoding.dtype in ("int4", "int2"))


def _with_weights_alone(job: Job, reference: Build) -> Graph:
    """Return the reference's graph with float activations, and each layer's weights at their rule's width."""
    rules = {}
    for op_id, match in reference.prepared.rules.items():
        weights = match.rule.op_config.weight_tensor_config if match.rule and match.mode is not Mode.FLOAT else None
        rules[op_id] = RuleMatch()
        if weights and weights.num_bits < 8:
            rules[op_id] = RuleMatch(Rule(".*", op_config=weight_only_config(max(weights.num_bits, 4))))
    graph = reference.plan.graph
    rules |= {op.origin: RuleMatch() for op in graph.ops(virtual=True) if not has_weights(op)}
    prepared = replace(reference.prepared, recipe=Recipe(), rules=rules, graph=graph)
    return lower_fused(pipeline.plan(job, prepared).plan)
