"""The parts that `auto` and `tune` share: the solver, the groups, the sensitivity and the rules."""

import itertools
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import ai_quant
from ai_quant.data.samples import Samples
from ai_quant.data.split import Split
from ai_quant.evaluation.quality import Quality
from ai_quant.litert.model.reader import read_model
from ai_quant.litert.model.writer import model_bytes
from ai_quant.pipeline.build import build
from ai_quant.recipes import precisions as menu
from ai_quant.search import best
from ai_quant.search.estimators import with_noise
from ai_quant.search.measuring import CandidateEvaluator
from ai_quant.search.op_groups import MAX_GROUPS, cut_into_op_groups, has_weights
from ai_quant.search.problem import BYTES, NOISE, RAM, SECONDS, ConversionCost, Problem
from ai_quant.search.recipes import RecipeWriter
from ai_quant.search.space import SearchSpace
from tests.support import litert
from tests.support.fast import open_job
from tests.support.nets import RELU, Net, two_layers

MENU = (menu.STATIC_8, menu.WEIGHTS_8, menu.WEIGHTS_4, menu.STATIC_4, menu.DYNAMIC_8, menu.FLOAT16, menu.BLOCKS_4)


def random_problem(seed, groups=6):
    random = np.random.default_rng(seed)
    is_allowed = random.random((groups, 3)) < 0.8
    is_allowed[np.arange(groups), random.integers(0, 3, groups)] = True
    conversions = [
        ConversionCost(
            tuple(random.choice(groups, random.integers(1, 4), replace=False).tolist()), *random.random((2, 4)) / 3
        )
        for _ in range(groups)
    ]
    problem = Problem(
        (BYTES, SECONDS, NOISE, NOISE),
        random.random((groups, 3, 4)),
        is_allowed,
        np.array([True, False, False]),
        conversions,
    )
    return problem, [problem.cost(choice) for choice in itertools.product(*map(np.flatnonzero, is_allowed))]


@pytest.mark.parametrize("seed", range(12))
def test_the_minimum_cut_is_the_cheapest_of_all_choices(seed):
    problem, costs = random_problem(seed)
    prices = np.random.default_rng(seed).random(4)
    found = problem.cheapest(prices)
    assert problem.is_allowed[np.arange(len(found)), found].all()
    assert problem.cost(found) @ prices == pytest.approx(min(cost @ prices for cost in costs))


@pytest.mark.parametrize(("names", "quantile", "most"), [([BYTES], 0.3, 1.03), ([BYTES, SECONDS], 0.4, 1.06)])
def test_a_choice_within_limits_is_near_the_best_of_all(names, quantile, most):
    ratios = []
    for problem, costs in map(random_problem, range(12)):
        limits = dict(zip(names, np.quantile(costs, quantile, axis=0), strict=False))
        found = problem.minimize({NOISE: 1}, limits)
        assert problem.is_within(found, limits)
        best = min(cost[2:].sum() for cost in costs if (cost <= problem.vector(limits, np.inf)).all())
        ratios.append(problem.total(found, NOISE).sum() / best)
        nearest = problem.minimize({NOISE: 1}, {BYTES: 1e-3})
        assert problem.total(nearest, BYTES) == pytest.approx(min(cost[0] for cost in costs))
    assert np.mean(ratios) < most


def test_a_correction_makes_the_estimate_what_was_measured():
    problem, _ = random_problem(0)
    assignment = problem.uniform(0)
    corrected = problem.corrected(assignment, {BYTES: 7, NOISE: np.array([0.5, 9])})
    assert corrected.cost(assignment) == pytest.approx([7, problem.cost(assignment)[1], 0.5, 9])


def test_a_limit_on_ram_bounds_every_moment_and_is_corrected_by_the_peak():
    held = np.array([[[1, 0, 0], [4, 0, 0]], [[0, 2, 0], [0, 8, 0]], [[0, 0, 1], [0, 0, 3]]], float)
    noise = np.array([[[1.0], [0.0]]] * 3)
    problem = Problem((NOISE,), noise, np.ones((3, 2), bool), np.array([True, False])).with_columns(RAM, held, {})
    assert problem.minimize({NOISE: 1}, {RAM: 5}) == (1, 0, 1)
    corrected = problem.corrected((1, 0, 1), {RAM: 6})
    assert corrected.total((1, 0, 1), RAM).tolist() == [6, 4, 5]
    assert corrected.minimize({NOISE: 1}, {RAM: 5}) == (0, 0, 1)


def test_a_deep_model_has_few_groups_and_keeps_its_layers_apart():
    net = Net()
    x = net.feed("x", (1, 4))
    for _ in range(100):
        x = net.op("FULLY_CONNECTED", x, net.normal(4, 4), None, shapes=[(1, 4)])
        for _ in range(4):
            x = net.op("TANH", x, shapes=[(1, 4)])
    graph = read_model(net.model(x))
    groups = cut_into_op_groups(graph)
    assert [op for group in groups for op in group.ops] == list(graph.ops(virtual=True))
    assert len(groups) <= MAX_GROUPS + 2
    assert max(sum(map(has_weights, group.ops)) for group in groups) == 1


def branched(names=None):
    net = Net()
    first = net.op("RELU", net.conv(net.feed("x", (1, 6, 6, 8)), 32, name="first"))
    joined = net.binary("ADD", first, net.conv(net.depthwise(first), 32, 1, name="second"))
    rows = net.reshape(net.pool("MAX_POOL_2D", joined), 1, 288)
    net.end(net.dense(net.dense(rows, 64, activation=RELU), 32, name="last"), signature="main")
    graph = net.graph()
    if names is not None:
        graph = replace(graph, tensors={i: replace(tensor, name=names) for i, tensor in graph.tensors.items()})
    return model_bytes(graph), net.data


def space_of(model, data):
    job, recipe = open_job(model, None, data)
    return job, SearchSpace(job, RecipeWriter(job, recipe, "test"), MENU, ())


def random_assignments(problem, count):
    random = np.random.default_rng(0)
    return [tuple(int(random.choice(np.flatnonzero(row))) for row in problem.is_allowed) for _ in range(count)]


def test_the_estimates_foretell_the_size_and_the_noise_of_any_mix():
    model, data = branched()
    job, space = space_of(model, data)
    problem = with_noise(
        space, space.problem, CandidateEvaluator(job, lambda: job.samples).outputs, job.samples.subset, 10
    )
    offsets = []
    for assignment in [problem.uniform(0), problem.uniform(1), *random_assignments(problem, 6)]:
        content = model_bytes(build(job, space.recipe(assignment, ())).graph)
        cost = problem.cost(assignment)
        assert -10 * np.log10(cost[-1]) == pytest.approx(litert.worst_snr(model, content, data, modes=[True]), abs=2.5)
        offsets.append(len(content) - cost[0])
    assert np.ptp(offsets) < 0.04 * len(content)


@pytest.mark.parametrize("names", [None, "", "same", "a.(b]+#"])
def test_rules_single_out_each_op_whatever_the_names(names):
    model, data = branched(names)
    _, space = space_of(model, list(data["x"]))
    for assignment in random_assignments(space.problem, 3):
        recipe = space.recipe(assignment, ())
        explanation = ai_quant.explain(model, recipe.to_json(), stats=space.reference.prepared.observed)
        assert not explanation.warnings
        assert explanation.counts()["removed"] == 1  # the RELU is merged in every mix
        for group, choice in zip(space.groups, assignment, strict=True):
            for op in filter(has_weights, group.ops):
                assert explanation.real_ops[op.id].mode == space.precision_of(op, choice).config.mode


def test_a_quarter_of_the_samples_is_held_out_of_every_class():
    model, _ = two_layers()
    numbers = np.arange(64, dtype=np.float32)
    data = {"x": np.tile(numbers[:, None, None], 64)}
    split = Split(Samples(read_model(model), data), holds_out=True)
    held_out = [int(feed["x"][0, 0]) for (_, feed), is_held_out in split.marked() if is_held_out]
    kept = [int(feed["x"][0, 0]) for _, feed in split.fit()]
    assert (len(held_out), sorted(held_out + kept)) == (16, numbers.tolist())
    assert {number % 4 for number in held_out} == {0, 1, 2, 3}
    assert [int(feed["x"][0, 0]) for _, feed in split.validation.samples] == held_out[::2]
    data["x"][held_out] = 1e6
    assert ai_quant.calibrate(model, data, hold_out=True).ranges["x"] == (0, max(kept))


def test_noise_can_be_scaled_by_a_fraction():
    problem, _ = random_problem(0)
    assignment = problem.uniform(0)
    assert problem.scaled({NOISE: 0.25}).cost(assignment) == pytest.approx(
        problem.cost(assignment) * [1, 1, 0.25, 0.25]
    )


def test_recovery_is_ranked_by_snr_too_where_a_task_counts_few_events():
    def merit(snr_db, task_db):
        return best._mean_quality(SimpleNamespace(quality=Quality(16, {"y": snr_db}, (1.0,), None, {"y": task_db})))

    assert merit(23, 2) > merit(12, 3.5)  # one box more or less
    assert merit(33, 10) > merit(35, 0)  # scores that die beside large coordinates
    assert merit(5, 30) == merit(0, 30)  # rows in another order
