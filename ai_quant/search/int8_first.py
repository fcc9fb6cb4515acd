"""`auto` for integer devices: the forms that take least come first, and give way only to a task that suffers."""

from collections.abc import Callable

from ai_quant.recipes.precisions import STATIC_8, STATIC_8_ONE_SCALE
from ai_quant.recipes.repeats import Repeats
from ai_quant.search.auto_search import MOST_GROWTH
from ai_quant.search.candidates import Candidate, Candidates
from ai_quant.search.estimators import with_noise
from ai_quant.search.loop import Trial
from ai_quant.search.problem import BYTES, RAM
from ai_quant.search.repeats import can_repeat, try_repeats, with_repeats
from ai_quant.search.space import SearchSpace


def _all_in_int8(space: SearchSpace, candidates: Candidates, steps: tuple[str, ...]) -> list[Candidate]:
    """Try int8 throughout, first with one scale for each dense layer. The last is the first that keeps the task."""
    tried = []
    for precision in (own for own in (STATIC_8_ONE_SCALE, STATIC_8) if own in space.precisions):
        assignment = space.problem.uniform(space.precisions.index(precision))
        found = (candidates.get(space.recipe(assignment, own)) for own in (steps, ()))
        tried.append(max(found, key=lambda candidate: candidate.quality.cautious_db))
        if not tried[-1].quality.harms_task:
            break
    return tried


def _repeated_in_int8(space: SearchSpace, candidates: Candidates, steps: tuple[str, ...]) -> Candidate | None:
    """Try int8 throughout with repeated channels, for which the file and any arena may grow by `MOST_GROWTH`."""
    if not (can_repeat(steps) and space.split):
        return None
    assignment = space.problem.uniform(space.precisions.index(STATIC_8))
    recipe = space.recipe(assignment, steps)

    def try_out(repeats: Repeats | None) -> Trial[Candidate]:
        made = candidates.get(with_repeats(recipe, repeats) if repeats else recipe)
        arena = {RAM: ram} if space.settings.target.arena and (ram := made.footprint.ram_bytes) else {}
        return Trial(assignment, made, {BYTES: made.bytes, **arena})

    plain = try_out(None)
    problem = space.problem.without(~space.marks(STATIC_8))
    problem = with_noise(space, problem, candidates.outputs, space.split.fit_subset, space.effort.auto_probing)
    limits = {name: MOST_GROWTH * cost for name, cost in plain.costs.items()}
    found = try_repeats(space, problem, plain, limits, try_out).made
    return found if found.quality.cautious_db > plain.made.quality.cautious_db else None


def choose_int8_first(
    space: SearchSpace, candidates: Candidates, steps: tuple[str, ...], search: Callable[[], Candidate]
) -> tuple[Candidate, tuple[str, ...]]:
    """Return the first that keeps the task, with remarks: plain int8, repeated channels, or what `search` finds.

    Without an arena int16 costs little, so the search comes first.
    """
    has_arena = bool(space.settings.target.arena)
    tried = _all_in_int8(space, candidates, steps) if has_arena else [search()]
    if tried[-1].quality.harms_task and (repeated := _repeated_in_int8(space, candidates, steps)):
        tried.append(repeated)
    if tried[-1].quality.harms_task and has_arena:
        tried.append(search())
    chosen = tried[-1]
    if chosen.quality.harms_task:
        chosen = max(reversed(tried), key=lambda own: own.quality.cautious_db)
    return chosen, _arena_remarks(tried[0], chosen) if has_arena else ()


def _arena_remarks(leanest: Candidate, chosen: Candidate) -> tuple[str, ...]:
    """Say what int16 costs and gains beside the leanest candidate, if the chosen one has any."""
    graph = chosen.built.graph
    count = sum(tensor.dtype == "int16" and not tensor.is_constant for tensor in graph.tensors.values())
    if not count:
        return ()
    more = max((chosen.footprint.ram_bytes or 0) - (leanest.footprint.ram_bytes or 0), 0)
    gain = chosen.quality.worst_snr_db - leanest.quality.worst_snr_db
    spent = f"{more:,} bytes of arena on int16 in {count} of its tensors"
    return (f"for the task, auto spends {spent}, for {gain:.1f} dB over int8",)
