"""Run steps once their needs are met, as many at a time as the pool and the memory budget allow."""

import heapq
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

from absl import logging

from ai_quant.app.batch.manifest import Manifest
from ai_quant.app.batch.pools import Pool, Reply
from ai_quant.app.batch.steps import Step, kernel_variables
from ai_quant.base.code_version import code_version

_WATCH_SECONDS = 0.2


class Schedule:
    """The run of some steps, which are listed after the steps that they need. A need that is not listed is met."""

    def __init__(
        self, steps: Sequence[Step], pool: Pool, manifest: Manifest, budget: int, timeout: float | None
    ) -> None:
        self._pool = pool
        self._manifest = manifest
        self._budget = budget
        self._timeout = timeout
        # Steps that others wait for go first, and then large ones, so that no worker is left alone at the end.
        self._ranked = sorted(steps, key=lambda step: (step.kind == "quantize", -step.memory))
        self._ranks = {step: rank for rank, step in enumerate(self._ranked)}
        self._unmet = {step: {need for need in step.needs if need in self._ranks} for step in steps}
        self._users: dict[Step, list[Step]] = {step: [] for step in steps}
        for step, needs in self._unmet.items():
            for need in needs:
                self._users[need].append(step)
        self._ready = sorted(self._ranks[step] for step in steps if not self._unmet[step])
        self._running: dict[Future[Reply], Step] = {}
        self._retried: set[Step] = set()

    def __iter__(self) -> Iterator[tuple[Step, Reply]]:
        """Yield each step as it ends, with a reply that holds a "summary" or an "error"."""
        while self._ready or self._running:
            self._start_what_fits()
            done, _ = wait(self._running, _WATCH_SECONDS, FIRST_COMPLETED)
            # A future that Dask cancels never wakes `wait`.
            for future in done or [future for future in self._running if future.cancelled()]:
                yield from self._finish(self._running.pop(future), self._pool.reply(future))
            if not done:
                self._pool.watch_workers()
                self._watch_memory()

    def _start_what_fits(self) -> None:
        """Start ready steps while the budget lasts. A step that is over the budget by itself runs alone."""
        held = sum(step.memory for step in self._running.values())
        while self._ready and len(self._running) < self._pool.slots:
            step = self._ranked[self._ready[0]]
            if self._running and held + step.memory > self._budget:
                return
            heapq.heappop(self._ready)
            held += step.memory
            logging.debug("starting to %s %s", step.kind, step.arguments["model"])
            self._running[self._pool.submit(self._request(step))] = step

    def _watch_memory(self) -> None:
        """Correct the guesses at memory. Past the budget, the newest step makes way and runs later."""
        used = {future: self._pool.memory(future) for future in self._running if not future.done()}
        for future, count in used.items():
            self._running[future].memory = max(self._running[future].memory, count)
        if len(used) > 1 and sum(used.values()) > self._budget:
            self._pool.evict(next(reversed(used)))

    def _finish(self, step: Step, reply: Reply) -> Iterator[tuple[Step, Reply]]:
        """Commit a step's output, or queue the step again, or fail it with all that need it."""
        # The system may have killed it for the others' memory, so a step whose process died gets one try alone.
        is_retried = reply.get("died") and step not in self._retried
        if reply.get("evicted") or is_retried:
            if is_retried:
                self._retried.add(step)
                step.memory = max(step.memory, self._budget)
            logging.debug("will %s %s again", step.kind, step.arguments["model"])
            heapq.heappush(self._ready, self._ranks[step])
        elif "error" in reply:
            # A step lists all that it needs, directly or not, so the failure reaches every user.
            yield from ((failed, reply) for failed in (step, *self._users[step]))
        elif refusal := self._manifest.why_kept(step.output):  # someone has changed it while the step ran
            yield step, {"error": refusal}
        else:
            _gather_warnings(step, reply["summary"])
            made = self._manifest.scratch / reply["made"]
            self._manifest.commit(made, step.output, step.key, reply["digest"], reply["summary"])
            for user in self._users[step]:
                self._unmet[user].discard(step)
                if not self._unmet[user]:
                    heapq.heappush(self._ready, self._ranks[user])
            yield step, reply

    def _request(self, step: Step) -> dict[str, Any]:
        return {
            "version": code_version(),
            "cwd": os.getcwd(),
            "scratch": str(self._manifest.scratch),
            "suffix": step.output.suffix,
            "kind": step.kind,
            "arguments": step.arguments,
            "timeout": self._timeout,
            "variables": kernel_variables(),
        }


def _gather_warnings(step: Step, summary: dict[str, Any]) -> None:
    """Add to a step's warnings those of the steps that it needed: only calibration has read all of the data."""
    earlier = [message for need in step.needs for message in need.warnings]
    step.warnings = list(dict.fromkeys([*summary.get("warnings", ()), *earlier]))
    summary["warnings"] = step.warnings
