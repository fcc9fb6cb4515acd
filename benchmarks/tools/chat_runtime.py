"""Use containers in LiteRT-LM, and print the result as JSON. It needs the tools of third_party/chat.txt.

python chat_runtime.py tokenize MODEL TEXT_FILE
python chat_runtime.py chat MODEL...       each one's reply, and the tokens that it decodes in a CPU second
python chat_runtime.py memory MODEL        the peak of the process in bytes, once it has replied
python chat_runtime.py score MODEL TEXT_FILE   the log-probability of each token in the second halves of some pieces
"""

import json
import re
import sys
import time
from pathlib import Path
from typing import Any

import litert_lm

_QUESTION = "Name the capital of France."  # the float SmolLM2-360M declines to answer "What is...?"
_OPENING = "The history of the Roman Empire, in ten long chapters. Chapter 1."
_DECODED, _ROUNDS = 64, 5
_PIECES, _HALF = 8, 300  # that are scored, and the characters of half of one


def _open(path: str) -> Any:
    litert_lm.set_min_log_severity(litert_lm.LogSeverity.ERROR)
    return litert_lm.Engine(path, litert_lm.Backend.CPU(thread_count=1), cache_dir=":nocache")


def _reply(engine: Any) -> str:
    with engine.create_conversation(sampler_config=litert_lm.SamplerConfig(top_k=1), max_output_tokens=24) as chat:
        return "".join(part["text"] for part in chat.send_message(_QUESTION)["content"])


def _speed(engine: Any) -> float:
    greedy = litert_lm.SamplerConfig(top_k=1)
    with engine.create_session(
        apply_prompt_template=False, sampler_config=greedy, max_output_tokens=_DECODED
    ) as session:
        session.run_prefill([_OPENING])
        start = time.process_time()
        (text,) = session.run_decode().texts
        return len(engine.tokenize(text)) / (time.process_time() - start)


def _chat(paths: list[str]) -> dict[str, Any]:
    engines = [_open(path) for path in paths]
    # The models take turns, so that a busy machine slows all alike.
    rounds = [[_speed(engine) for engine in engines] for _ in range(_ROUNDS)]
    speeds = map(max, zip(*rounds, strict=True))
    return {path: [_reply(engine), speed] for path, engine, speed in zip(paths, engines, speeds, strict=True)}


def _memory(path: str) -> int:
    _reply(_open(path))
    status = Path("/proc/self/status").read_text()  # getrusage would count the parent that started this process
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0])


def _tokenize(path: str, text: str) -> Any:
    return _open(path).tokenize(Path(text).read_text(encoding="utf-8"))


def _score(path: str, text: str) -> list[float]:
    engine, content = _open(path), " ".join(Path(text).read_text(encoding="utf-8").split())
    scores = []
    for middle in range(_HALF, 2 * _HALF * _PIECES, 2 * _HALF):
        with engine.create_session(apply_prompt_template=False) as session:
            session.run_prefill([content[middle - _HALF : middle]])
            scores += session.run_text_scoring([content[middle : middle + _HALF]], True).token_scores[0]
    return scores


if __name__ == "__main__":
    command, *words = sys.argv[1:]
    commands: dict[str, Any] = {
        "chat": lambda *paths: _chat(list(paths)),
        "memory": _memory,
        "tokenize": _tokenize,
        "score": _score,
    }
    print(json.dumps(commands[command](*words)))
