"""Check a written language model: on text through prefill and decode, and in LiteRT-LM if that is installed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ai_quant.algorithms.base import DEFAULT_MEMORY
from ai_quant.app.api.model_file import Part
from ai_quant.app.report.report import Report
from ai_quant.errors import CheckError, InterpreterError
from ai_quant.evaluation.check import UNVERIFIED, VERIFIED
from ai_quant.evaluation.logits import LOGITS
from ai_quant.evaluation.measurement import Measurement
from ai_quant.evaluation.metrics import output_title
from ai_quant.evaluation.outputs import OutputComparison
from ai_quant.evaluation.verdict import judge
from ai_quant.language import chat
from ai_quant.language.metric import LanguageScore, score_language_model
from ai_quant.language.model import LanguageModel, Tokens
from ai_quant.language.text import Text, spread
from ai_quant.litert.model.calls import Sample, StatePairs
from ai_quant.litert.model.graph import Graph
from ai_quant.litert.model.reader import read_model
from ai_quant.litert.model.source import ModelSource

_COMPARED_TOKENS = 2048  # of the user's text, of which the end of each passage is scored


@dataclass(frozen=True, eq=False)
class TextComparison:
    """The part of `compare` that reads text. It leaves out the KV caches, which would take far longer."""

    text: Text
    name: str
    passages: list[Tokens]

    @classmethod
    def of(cls, source: ModelSource, graph: Graph, state: StatePairs, data: Any) -> "TextComparison | None":
        """Return the comparison on `data` or on the built-in text, or None if it is not one of language models."""
        text = Text.of(LanguageModel.of(source, graph, state), data, DEFAULT_MEMORY)
        if text is None:
            return None
        name, passages = (text.name, spread(text.passages, _COMPARED_TOKENS)) if text.path else text.for_checking()
        return cls(text, name, passages) if passages else None

    def first_calls(self) -> list[Sample]:
        """Return a few calls, on which the latency and the layers are measured."""
        return [sample for sample, _ in self.text.model.calls(self.passages[0], 2)]

    def measure(self, quantized: ModelSource) -> tuple[Measurement, dict[str, OutputComparison]]:
        """Return the figures of the logits, for the verdict and for the table of outputs."""
        model = self.text.model
        title = _title_of_logits(model)
        other = same_decoder_in(quantized, model)
        score = score_language_model(model, other, self.passages, self.name, self.text.memory)
        perplexities = score.float_perplexity, score.quantized_perplexity
        output = OutputComparison(
            score.snr_db, None, None, score.top_token_agreement, LOGITS, score.kl_divergence, *perplexities
        )
        return score.measurement(title, self.text.path is not None), {title: output}


def checked_on_text(reports: Mapping[Part, Report], text: Text, path: Path) -> dict[Part, Report]:
    """Run the written decoder with the written embedder. What that shows holds for both."""
    if not reports:
        return {}
    first = next((part for part in reports if part.job.driver), next(iter(reports)))
    checked = _with_language_check(reports[first], text, path)
    shared = {part: replace(own, verdict=checked.verdict) for part, own in reports.items() if checked.language}
    return {**shared, first: checked}


def _with_language_check(report: Report, text: Text, path: Path) -> Report:
    """Return the decoder's report with what the file at `path` does on text. Raises `CheckError` if it fails there."""
    name, passages = text.for_checking()
    report = replace(report, warnings=(*report.warnings, *text.warnings))
    if not passages or report.check.status == UNVERIFIED:
        return report
    written = ModelSource.open_whole(path)
    score = _score(text, same_decoder_in(written, text.model), passages, name)
    reply, warnings = _chat(text.model.source, path) if written.is_container else (None, ())
    ran = replace(report.check, reply=reply)
    if ran.status != VERIFIED:
        ran = replace(ran, status=VERIFIED, detail="it runs in LiteRT with XNNPACK, some layers at a time")
    measurement = score.measurement(_title_of_logits(text.model), text.holds_out)
    judged = replace(report, check=ran, verdict=judge(measurement), measurement=measurement, language=score)
    return replace(judged, warnings=(*report.warnings, *warnings))


def _title_of_logits(model: LanguageModel) -> str:
    assert model.predictor.logits
    return output_title(model.graph, model.predictor.signature.key, model.predictor.logits)


def same_decoder_in(other: ModelSource, model: LanguageModel) -> LanguageModel:
    """Return the form of `model` that another file holds. It has the same signatures, so it has the same roles."""
    source = other.select(model.source.selector) if other.is_container else other
    if source.whole is None:
        source = replace(source, whole=model.source.whole)  # a lone decoder reads the original's embeddings
    graph = read_model(source)
    own = {signature.key: signature for signature in graph.entry_points}
    prefill, decode = (
        roles and replace(roles, signature=own[roles.signature.key])
        for roles in (model.decoder.prefill, model.decoder.decode)
    )
    return LanguageModel(source, graph, model.state, replace(model.decoder, prefill=prefill, decode=decode))


def _score(text: Text, quantized: LanguageModel, passages: Sequence[Tokens], name: str) -> LanguageScore:
    original = text.model
    try:
        return score_language_model(original, quantized, passages, name, text.memory)
    except InterpreterError as cause:
        # If the original fails too, this raises with its own name.
        list(original.predict([sample for sample, _ in original.calls(passages[0], 1)], text.memory))
        raise CheckError(
            f"{original.source.name}: the quantized model fails on text ({cause}), so nothing was written"
        ) from None


def _chat(decoder: ModelSource, path: Path) -> tuple[str | None, tuple[str, ...]]:
    """Return LiteRT-LM's reply, or a warning if it refuses the original too."""
    original = decoder.whole.path if decoder.whole else None
    if not chat.is_installed():
        return None, ()
    try:
        return chat.reply_of(path), ()
    except InterpreterError as cause:
        if original is None or not _chats(original):
            return None, (f"LiteRT-LM does not take the result, nor is it known to take the original ({cause})",)
        raise CheckError(
            f"{original}: LiteRT-LM refuses the quantized container ({cause}), so nothing was written; "
            "try llm_wi4 or llm_wi8"
        ) from None


def _chats(container: Path) -> bool:
    try:
        chat.reply_of(container)
    except InterpreterError:
        return False
    return True
