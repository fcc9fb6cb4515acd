"""Quantize with litert-quantizer, in its own environment."""

import json
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.environments import python_of
from benchmarks.outside import PROJECT

# One import serves all jobs. Each runs in a fork, so that a crash ends only that job.
_DRIVER = """
import json, os, sys
sys.path.insert(0, sys.argv[1])
from benchmarks.tools import peer
for job in json.load(sys.stdin):
    if not os.fork():
        try:
            peer.main(*job)
        finally:
            os._exit(0)
    os.wait()
"""


class PeerJob(NamedTuple):
    model: Path
    recipe: str
    samples: Path
    output: Path  # absent afterwards if the peer failed
    at_its_best: bool  # given today's op codes, dense float32 weights, a signature, and true minima and maxima


def run_peer(jobs: Sequence[PeerJob]) -> None:
    command = [str(python_of("peer")), "-B", "-c", _DRIVER, str(PROJECT)]
    subprocess.run(command, input=json.dumps(jobs, default=str), text=True, capture_output=True, check=True)
