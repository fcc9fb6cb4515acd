"""The built-in program of an encoder-decoder: encode a sample, and decode greedily from a prompt to a stop token."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ai_quant.base.progress import track
from ai_quant.data.samples import Samples
from ai_quant.errors import DataError
from ai_quant.evaluation.evaluator import Original
from ai_quant.evaluation.exam import Evidence
from ai_quant.evaluation.logits import LOGITS, Divergence, kind_of_scores
from ai_quant.evaluation.measurement import Measurement
from ai_quant.evaluation.metrics import ErrorStats, output_title
from ai_quant.evaluation.tasks.loss import AGREEMENT, TRANSCRIPT, share_lost
from ai_quant.evaluation.tasks.meter import OutputFigures
from ai_quant.evaluation.tasks.task import TaskFigures
from ai_quant.evaluation.tasks.tokens import divergence_loss
from ai_quant.language.programs.model import Model, loaded
from ai_quant.language.programs.program import Items, Program
from ai_quant.language.programs.transcripts import error_rate
from ai_quant.litert.model.calls import Feed
from ai_quant.litert.model.reader import read_model
from ai_quant.litert.model.source import ModelSource
from ai_quant.litert.ops.encoder_decoder import EncoderDecoder, entries_of, find_encoder_decoder
from ai_quant.litert.ops.state import state_pairs
from ai_quant.numerics.mask_values import SYNTHETIC_MASK_VALUE
from ai_quant.recipes.settings import Settings

_NO_END = "the float model never gives the stop token"


@dataclass(frozen=True)
class Transcript:
    """The prompt and the tokens that follow it, with the logits from which each of those was chosen."""

    tokens: list[int]
    logits: np.ndarray

    def start(self, count: int) -> "Transcript":
        """Return it as far as so many tokens after the prompt."""
        return Transcript(self.tokens[: len(self.tokens) - len(self.logits) + count], self.logits[:count])


@dataclass(frozen=True)
class Chain:
    """A loaded encoder and decoder. Each run of the decoder starts from an empty cache."""

    roles: EncoderDecoder
    settings: Settings
    encoder: Model
    decoder: Model

    def __call__(self, sample: Feed) -> Transcript:
        return self.decode(self.encode(sample), self.settings.prompt)

    def encode(self, sample: Feed) -> Feed:
        """Return the decoder's inputs that stay the same for a sample."""
        self.encoder.reset()
        results = sample | self.encoder(self.roles.encoder.signature.key, **sample)
        return {name: results[source] for name, source in self.roles.links.items()}

    def decode(self, linked: Feed, start: Sequence[int]) -> Transcript:
        """Go on from these tokens, until a stop token or the end of the context."""
        tokens = list(start)
        rows = []
        for row in self._logits(linked, tokens):
            rows.append(row)
            if len(rows) == len(tokens):
                tokens.append(int(row.argmax()))
                if self.has_ended(tokens):
                    break
        return Transcript(tokens, np.stack(rows[len(self.settings.prompt) - 1 :]))

    def follow(self, linked: Feed, other: Transcript) -> np.ndarray:
        """Return the logits that this decoder gives along the tokens of another."""
        return np.stack(list(self._logits(linked, other.tokens[:-1]))[len(self.settings.prompt) - 1 :])

    def has_ended(self, tokens: Sequence[int]) -> bool:
        return tokens[-1] in self.settings.stop

    def _logits(self, linked: Feed, tokens: list[int]) -> Iterator[np.ndarray]:
        """Yield the logits after each token. The caller may add tokens meanwhile."""
        roles = self.roles
        self.decoder.reset()
        done = 0
        while done < min(len(tokens), roles.context):
            count = len(tokens) if roles.has_all_rows else done + 1
            feed = self._feed(tokens[:count]) | ({} if done else linked)
            rows = self.decoder.output(roles.decoder.signature.key, roles.logits, feed).reshape(-1, roles.vocabulary)
            yield from rows[done:count] if roles.has_all_rows else rows[-1:]
            done = count

    def _feed(self, tokens: list[int]) -> Feed:
        """Return the tokens, positions and masks of the call that reads the last of these tokens."""
        roles = self.roles
        last = len(tokens) - 1
        places = np.array([last]) if roles.length == 1 else np.arange(max(roles.length, len(tokens)))

        def shape_of(name: str) -> list[int]:
            *outer, inner = roles.decoder.input(name).stated_shape or (1,)
            rows = [len(places) if size == -1 and len(outer) > 1 else abs(size) for size in outer[-1:]]
            is_open = len(tokens) if name in roles.masks else len(places)
            return [*map(abs, outer[:-1]), *rows, is_open if inner == -1 else inner]

        # No earlier token sees those that fill the room. Repeats give the fit likelier values than padding would.
        feed = {roles.tokens: np.take(tokens, places, mode="wrap").reshape(shape_of(roles.tokens))}
        for name in roles.positions:
            shape = shape_of(name)
            feed[name] = np.broadcast_to(places if shape[-1] == len(places) else last, shape)
        for name, is_added in roles.masks.items():
            shape = shape_of(name)
            has_rows = shape[-2:-1] == [len(places)]
            is_seen = np.broadcast_to(np.arange(shape[-1]) <= (places[:, None] if has_rows else last), shape)
            feed[name] = np.where(is_seen, 0.0, SYNTHETIC_MASK_VALUE) if is_added else is_seen
        return feed


class Greedy(Program):
    """The user gives the encoder's inputs. The half of the chain that is in another file runs as it is."""

    def __init__(self, original: Original, data: Any, settings: Settings) -> None:
        self._companion = _companion(settings)
        owners = [original, *([self._companion] if self._companion else [])]
        entries = [entry for own in owners for entry in entries_of(own.graph, own.state)]
        self.roles = roles = find_encoder_decoder(entries, settings.link)
        _refuse_wrong_tokens(roles, settings)
        graph, signature, state = roles.encoder
        if self._companion and graph is roles.decoder.graph:
            raise DataError(f"{graph.source}: it has both the encoder and the decoder; leave out --companion")
        alone = replace(graph, signatures=(signature,)) if graph.signatures else graph
        items = Items(Samples(alone, data, {signature.key: state}, settings.trust_data))
        super().__init__(original, items, settings)

    @property
    def usual_recipe(self) -> str:
        return "llm_wi8"

    def is_summed_up(self, key: str) -> bool:
        decoder = self.roles.decoder
        return self.roles.has_all_rows and decoder.graph is self.original.graph and key == decoder.signature.key

    @contextmanager
    def running(self, model: Model) -> Iterator[Chain]:
        with self.chains() as chain_of:
            yield chain_of(model)

    @contextmanager
    def chains(self) -> Iterator[Callable[[Model], Chain]]:
        """Hold a function within a block that gives the whole chain for a form of the model."""
        with loaded(self._companion) if self._companion else nullcontext() as other:

            def chain_of(model: Model) -> Chain:
                halves = self.roles.encoder, self.roles.decoder
                encoder, decoder = (
                    other if other and own.graph is not self.original.graph else model for own in halves
                )
                return Chain(self.roles, self.settings, encoder, decoder)

            yield chain_of

    def compare(self, models: tuple[Model, Model], items: Sequence[Any], evidence: Evidence) -> Measurement:
        """The KL divergence is along the float model's tokens, and the errors are of the chain's own."""
        graph, signature, _ = self.roles.decoder
        title = output_title(graph, signature.key, self.roles.logits)
        start = len(self.settings.prompt)
        errors = ErrorStats()
        divergences, pairs = [], []
        with self.chains() as chain_of:
            before, after = map(chain_of, models)
            for item in track(items, "measuring", "sample"):
                expected, linked = before(item), after.encode(item)
                if not all(np.isfinite(value).all() for value in linked.values()):
                    return Measurement(evidence, {}, {}, {title: "is fed NaN or infinity by the encoder"})
                logits = after.follow(linked, expected)
                errors.add(expected.logits, logits)
                if errors.fault:
                    return Measurement(evidence, {}, {}, {title: errors.fault})
                divergences.append(divergence_of(expected.logits, logits))
                chosen = [*expected.tokens[:start], *logits.argmax(1).tolist()]
                # Up to the first token that differs, the chain's own transcript has gone the same way.
                differs = (n for n in itertools.count(start) if n == len(chosen) - 1 or chosen[n] != expected.tokens[n])
                own = chosen[: next(differs) + 1]
                if not after.has_ended(own) and len(own) <= self.roles.context:
                    own = after.decode(linked, own).tokens
                pairs.append((expected.tokens[start:], own[start:]))
        ends = np.array([[before.has_ended(tokens) for tokens in pair] for pair in pairs])
        task = _figures(divergences, pairs, ends[:, 0] & ~ends[:, 1])
        warnings: tuple[str, ...] = ()
        if not ends[:, 0].any():
            evidence = replace(evidence, doubt=_NO_END)
            warnings = (f"{graph.source}: {_NO_END}; check --prompt, --stop, the samples and any --link",)
        outputs = {title: OutputFigures(None, task, leads_task=True)}
        return Measurement(evidence, {title: errors.snr_db}, outputs, warnings=warnings)


def divergence_of(expected: np.ndarray, actual: np.ndarray) -> Divergence:
    divergence = Divergence(kind_of_scores(expected) or LOGITS)
    divergence.add(expected, actual, {})
    return divergence


def _figures(
    divergences: Sequence[Divergence], pairs: Sequence[tuple[list[int], list[int]]], is_endless: np.ndarray
) -> TaskFigures:
    divergence = divergence_loss(*np.array([(own.nats, own.rows) for own in divergences]).T)
    errors = error_rate("token errors", pairs)
    # A few samples that all end would leave a wide interval, which token errors cover already.
    endless = [share_lost(AGREEMENT, "transcripts that end", is_endless, np.ones(len(pairs)))] * bool(is_endless.any())
    figures = {"kl_divergence": divergence.points / 100, "token_errors": errors.points / 100}
    return TaskFigures(TRANSCRIPT, figures | {"endless": int(is_endless.sum())}, (divergence, errors, *endless))


def _companion(settings: Settings) -> Original | None:
    if settings.companion is None:
        return None
    source = ModelSource.open(settings.companion)
    graph = read_model(source)
    return Original(source, graph, state_pairs(graph))


def _refuse_wrong_tokens(roles: EncoderDecoder, settings: Settings) -> None:
    where = roles.decoder.graph.source
    if not (settings.prompt and settings.stop):
        raise DataError(f"{where}: decoding needs the tokens that start it and that end it; pass --prompt and --stop")
    if (highest := max(*settings.prompt, *settings.stop)) >= roles.vocabulary:
        raise DataError(f"{where}: it has {roles.vocabulary} tokens, and so no {highest}; check --prompt and --stop")
    if len(settings.prompt) > roles.context:
        raise DataError(f"{where}: its decoder reads only {roles.context} tokens; give a shorter --prompt")
