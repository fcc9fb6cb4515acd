"""`auto` within a tensor arena: the forms that take least come first, and give way only to a task that suffers."""

from collections.abc import Sequence

from ai_quant.recipes.precisions import STATIC_8, STATIC_8_ONE_SCALE
from ai_quant.search.candidates import Candidate, Candidates
from ai_quant.search.space import SearchSpace

ARENA_REMARK = "for the task, auto spends"  # starts the remark that a summary shows


def all_in_int8(space: SearchSpace, candidates: Candidates, steps: tuple[str, ...]) -> list[Candidate]:
    """Try int8 throughout, first with one scale for each dense layer. The last is the first that keeps the task."""
    tried = []
    for precision in (own for own in (STATIC_8_ONE_SCALE, STATIC_8) if own in space.precisions):
        assignment = space.problem.uniform(space.precisions.index(precision))
        found = (candidates.get(space.recipe(assignment, own)) for own in (steps, ()))
        tried.append(max(found, key=lambda candidate: candidate.quality.cautious_db))
        if not tried[-1].quality.harms_task:
            break
    return tried


def arena_remarks(narrow: Sequence[Candidate], chosen: Candidate) -> tuple[str, ...]:
    """Say what int16 costs and gains beside the leanest candidate, if the chosen one has any."""
    graph = chosen.built.graph
    count = sum(tensor.dtype == "int16" and not tensor.is_constant for tensor in graph.tensors.values())
    if not (narrow and count):
        return ()
    more = max((chosen.footprint.ram_bytes or 0) - (narrow[0].footprint.ram_bytes or 0), 0)
    gain = chosen.quality.worst_snr_db - narrow[0].quality.worst_snr_db
    return (f"{ARENA_REMARK} {more:,} bytes of arena on int16 in {count} of its tensors, for {gain:.1f} dB over int8",)
