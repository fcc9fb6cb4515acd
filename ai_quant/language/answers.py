"""Ask a chat model for a long answer, and tell whether it loops where its original does not."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ai_quant.algorithms.products import reproducible
from ai_quant.base.parallel import thread_count
from ai_quant.base.scratch import scratch_folder
from ai_quant.language.batched_decoder import BatchedDecoder
from ai_quant.language.model import LanguageModel
from ai_quant.language.tokenizer import Tokenizer
from ai_quant.litert.model.writer import save_model
from ai_quant.litert.runtime.limits import run_seconds
from ai_quant.litert.runtime.ports import signature_specs
from ai_quant.litert.runtime.segments import cut_into_segments, port_name
from ai_quant.litert.runtime.session import Session
from ai_quant.litert.runtime.worker import in_child

REQUESTS = (
    "Explain in detail how a city gets its drinking water, from the source to the tap.",
    "Write a long story about a girl who finds an old map in her grandfather's attic.",
    "Describe the history of the bicycle, and how it changed the way people live.",
)
LENGTH = 256  # of an answer, in tokens
SURE_LOOPS = 2  # any change may tip one greedy answer of a small model into a loop
_LEAST_REPEATED = 48  # tokens
_REPEATED_SHARE = 0.9  # a list that loops still counts its items
_THREADED_FROM_BYTES = 1 << 27  # of a model; on a smaller one the threads mostly wait for each other

Answerer = Callable[[str], Sequence[int]]  # from a request to the tokens of the greedy answer


@dataclass(frozen=True)
class Answers:
    """What the quantized model did on the requests. The original answers only those on which it looped."""

    asked: int
    tokens: int  # of the longest
    loops: int
    original_loops_too: bool | None  # on one of those requests; None if it was not asked

    @classmethod
    def of(cls, quantized: Answerer, original: Answerer) -> "Answers":
        """Ask for one answer, and for more only if that loops."""
        answers: dict[str, Sequence[int]] = {}
        looped: list[str] = []
        for request in REQUESTS:
            answers[request] = quantized(request)
            looped += [request] * loops(answers[request])
            if len(looped) in (0, SURE_LOOPS):
                break
        before = any(loops(original(own)) for own in looped) if len(looped) == SURE_LOOPS else None
        return cls(len(answers), max(map(len, answers.values())), len(looped), before)

    @property
    def has_new_loops(self) -> bool:
        return self.original_loops_too is False

    def __str__(self) -> str:
        if not self.loops:
            return f"an answer of {self.tokens} tokens does not loop"
        others = {None: "which may be chance", False: "where the original's do not", True: "but the original loops too"}
        return f"{self.loops} of {self.asked} long answers end in a loop, {others[self.original_loops_too]}"


def loops(answer: Sequence[int]) -> bool:
    """Tell whether an answer ends in at least three rounds of nearly the same tokens."""
    tokens = np.asarray(answer)
    for period in range(1, len(tokens) // 3 + 1):
        span = max(2 * period, _LEAST_REPEATED)
        if (
            span + period <= len(tokens)
            and np.mean(tokens[-span:] == tokens[-span - period : -period]) >= _REPEATED_SHARE
        ):
            return True
    return False


def answerer(model: LanguageModel | BatchedDecoder, tokenizer: Tokenizer) -> Answerer:
    """Return what answers with this model: in NumPy if it is a batched form, and else in LiteRT."""
    decoder = (model.model if isinstance(model, BatchedDecoder) else model).decoder
    stop = _end_of_turn(tokenizer)

    def answer(request: str) -> list[int]:
        prompt = tokenizer.tokens([{"role": "user", "content": request}], awaits_reply=True)
        prompt = [token for token in prompt if token < decoder.vocabulary][-(decoder.context // 2) :] or [0]
        length = min(len(prompt) + LENGTH, decoder.context)
        if isinstance(model, LanguageModel):
            return _in_litert(model.for_tokens(length), prompt, length, stop)
        caches = model.empty_caches(1, length)
        with reproducible():
            return _greedy(
                lambda token, at: model.step(caches, np.array([token], np.int32), at, length), prompt, length, stop
            )

    return answer


def _end_of_turn(tokenizer: Tokenizer) -> int | None:
    """Return the token with which the chat template ends the assistant's turn."""
    if not (tokenizer.template or tokenizer.affixes):
        return None
    chat = [{"role": "user", "content": "A"}, {"role": "assistant", "content": "A"}]
    short, long = (tokenizer.tokens([chat[0], {**chat[1], "content": content}]) for content in ("A", "A A"))
    return next((before for before, after in zip(short, long, strict=False) if before != after), None)


def _in_litert(model: LanguageModel, prompt: list[int], length: int, stop: int | None) -> list[int]:
    roles = model.predictor
    (whole,) = cut_into_segments(model.runnable, {roles.signature.key}, model.state, {model.logits}, 1 << 62)
    (spec,) = signature_specs(whole.graph, whole.state)

    def generate(_: Iterator[None]) -> list[int]:
        with scratch_folder() as folder:
            save_model(whole.graph, path := folder / "decode.tflite")
            threads = thread_count() if path.stat().st_size >= _THREADED_FROM_BYTES else 1
            session = Session(path, [spec], threads=threads)

            def step(token: int, position: int) -> np.ndarray:
                feeds = model.feeds(roles, np.array([[token]], np.int32), np.array([position]))
                feed = {port_name(roles.signature.inputs[name]): values[0] for name, values in feeds.items()}
                return session.run(spec.key, feed)[port_name(model.logits)]

            return _greedy(step, prompt, length, stop)

    return in_child(generate, seconds=length * run_seconds())


def _greedy(step: Callable[[int, int], np.ndarray], prompt: list[int], length: int, stop: int | None) -> list[int]:
    """Return the answer up to its end, or up to where it is plain that it loops."""
    for position, token in enumerate(prompt[:-1]):
        step(token, position)
    tokens = prompt[-1:]
    for position in range(len(prompt) - 1, length - 1):
        tokens.append(int(step(tokens[-1], position).argmax()))
        if tokens[-1] == stop or (len(tokens) % 16 == 0 and loops(tokens[1:])):
            break
    return tokens[1:]
