"""The child process of `runtime.isolated`: it runs one trial, and records the outcome."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from ai_quant.errors import InterpreterError, one_line
from ai_quant.model.calls import Feed
from ai_quant.runtime.forked import limit_time
from ai_quant.runtime.ports import SignatureSpec
from ai_quant.runtime.session import Session

_TIMING_SECONDS, _TIMING_RUNS = 0.15, 200


def main(folder: Path, number: int) -> None:
    outcome: dict[str, Any]
    try:
        outcome = _run(folder, number, json.loads((folder / f"{number}.job").read_bytes()))
    except InterpreterError as cause:
        outcome = {"error": str(cause)}
    except OSError as cause:
        outcome = {"error": cause.strerror, "errno": cause.errno}
    except Exception as cause:  # the bindings raise all kinds on a damaged model
        outcome = {"error": f"{type(cause).__name__}: {one_line(cause)}"}
    (draft := folder / f"{number}.draft").write_text(json.dumps(outcome), encoding="utf-8")
    draft.replace(folder / f"{number}.json")


def _run(folder: Path, number: int, trial: dict[str, Any]) -> dict[str, Any]:
    limit_time(trial["seconds"])
    session = Session(Path(trial["model"]), [SignatureSpec.from_json(e) for e in trial["entries"]], trial["xnnpack"])
    if trial["load_only"]:
        session.allocate()
        return {}
    last_feeds: dict[str, Feed] = {}
    with (folder / "samples").open("rb") as source, (folder / f"{number}.outputs").open("wb") as results:
        for key, names in trial["samples"]:
            limit_time(trial["seconds"])
            last_feeds[key] = {name: np.load(source, allow_pickle=False) for name in names}
            for value in session.run(key, last_feeds[key]).values():
                np.save(results, value if value.dtype.kind in "biufc" else np.zeros(0), allow_pickle=False)
    limit_time(0)
    outcome: dict[str, Any] = {"undelegated": session.undelegated_ops() if trial["xnnpack"] else []}
    if trial["timed"]:
        outcome["seconds"] = sum(_best_time(session, key, feed) for key, feed in last_feeds.items())
    return outcome


def _best_time(session: Session, key: str, feed: Feed) -> float:
    stored = session.to_stored(key, feed)
    times: list[float] = []
    while len(times) < 2 or (sum(times) < _TIMING_SECONDS and len(times) < _TIMING_RUNS):
        start = time.perf_counter()
        session.run_stored(key, stored)
        times.append(time.perf_counter() - start)
    return min(times)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
