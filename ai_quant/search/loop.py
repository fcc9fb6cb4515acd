"""The one loop of every search for precisions: solve the estimates, try the answer, and correct the estimates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from ai_quant.base.deadline import Deadline
from ai_quant.base.progress import track
from ai_quant.search.problem import Assignment, Costs, Problem

Made = TypeVar("Made")


@dataclass(frozen=True, eq=False)
class Trial(Generic[Made]):
    """What an assignment became, and those of its costs that were measured."""

    assignment: Assignment
    made: Made
    costs: Costs


class Goal(Protocol[Made]):
    """What a search is after."""

    def solve(self, problem: Problem, tried: Sequence[Trial[Made]]) -> Assignment:
        """Return the assignment to try next."""

    def is_settled(self, tried: Sequence[Trial[Made]]) -> bool:
        """Tell whether another trial would gain too little."""


def search(
    problem: Problem,
    goal: Goal[Made],
    try_out: Callable[[Assignment], Trial[Made]],
    attempts: int,
    deadline: Deadline,
) -> tuple[list[Trial[Made]], Problem]:
    """Return the trials in their order, and the problem as the last one has corrected it. The first always runs."""
    tried: list[Trial[Made]] = []
    for _ in track(range(attempts), "searching", "model"):
        assignment = goal.solve(problem, tried)
        if any(trial.assignment == assignment for trial in tried):
            break
        tried.append(try_out(assignment))
        problem = problem.corrected(assignment, tried[-1].costs)
        if goal.is_settled(tried) or deadline.has_passed:
            break
    return tried, problem
