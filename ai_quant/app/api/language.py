"""Check a written language model: on text through prefill and decode, on a long answer, and in LiteRT-LM."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from ai_quant.algorithms.base import DEFAULT_MEMORY
from ai_quant.app.api.model_file import Part
from ai_quant.app.report.report import Report
from ai_quant.base.scratch import ScratchFolder
from ai_quant.errors import CheckError, InterpreterError, ResourceError
from ai_quant.evaluation.check import UNVERIFIED, VERIFIED, RunCheck
from ai_quant.evaluation.logits import LOGITS
from ai_quant.evaluation.measurement import Measurement
from ai_quant.evaluation.metrics import output_title
from ai_quant.evaluation.outputs import OutputComparison
from ai_quant.evaluation.verdict import DEGRADED, RUINED, Verdict, judge
from ai_quant.language import answers, chat, check_text
from ai_quant.language.answers import Answers, answerer
from ai_quant.language.metric import LanguageScore, likelihood_measurement, score_language_model
from ai_quant.language.model import LanguageModel, Tokens
from ai_quant.language.readings import readings_of
from ai_quant.language.stand_ins import DELTA_RULE, widened
from ai_quant.language.text import Text, spread
from ai_quant.litert.model.calls import Sample, StatePairs
from ai_quant.litert.model.graph import Graph
from ai_quant.litert.model.source import ModelSource
from ai_quant.litert.model.writer import save_model

_COMPARED_TOKENS = 2048  # of the user's text, of which a part of each passage is scored
_INSTALL = 'run `pip install ".[chat]"` in ai_quant\'s folder'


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
        return list(self.text.samples_of(self.passages[:1], 2))

    def stand_ins(self, quantized: ModelSource) -> tuple[ModelSource, ModelSource] | None:
        """Return forms of both models that LiteRT can run, if it cannot run the original as it is."""
        model = self.text.model
        graphs = widened(model.runnable), model.in_file(quantized).runnable
        if graphs[0] is model.graph or model.predictor.is_split:
            return None
        paths = [self._folder.path / name for name in ("original.tflite", "quantized.tflite")]
        for graph, path in zip(graphs, paths, strict=True):
            save_model(graph, path)
        return ModelSource.open(paths[0]), ModelSource.open(paths[1])

    @cached_property
    def _folder(self) -> ScratchFolder:
        return ScratchFolder()

    def measure(self, quantized: ModelSource) -> tuple[Measurement, dict[str, OutputComparison]]:
        """Return the figures of the logits, for the verdict and for the table of outputs."""
        title = _title_of_logits(self.text.model)
        score = _score(self.text, self.text.model.in_file(quantized), self.passages, self.name)
        perplexities = score.float_perplexity, score.quantized_perplexity
        output = OutputComparison(
            score.snr_db, None, None, score.top_token_agreement, LOGITS, score.kl_divergence, *perplexities
        )
        return score.measurement(title, self.text.path is not None), {title: output}


def checked_on_text(reports: Mapping[Part, Report], text: Text, path: Path) -> dict[Part, Report]:
    """Run the written decoder with the written embedders. What that shows holds for all of them.

    Raises `CheckError` if the file at `path` fails where its original does not.
    """
    if not reports:
        return {}
    first = next((part for part in reports if part.job.driver), next(iter(reports)))
    report = reports[first]
    if report.check.status != UNVERIFIED or not first.recipe.settings.export_only:
        report = _checked(report, text, path)
    is_judged = report.verdict is not reports[first].verdict
    shared = {part: replace(own, verdict=report.verdict) for part, own in reports.items() if is_judged}
    return {**shared, first: replace(report, warnings=tuple(dict.fromkeys((*report.warnings, *text.warnings))))}


def _checked(report: Report, text: Text, path: Path) -> Report:
    """Return the decoder's report with what the file does on text, in LiteRT and in LiteRT-LM."""
    name, passages = text.for_checking()
    if not passages:
        fix = "pass text with -d, and name a tokenizer with --tokenizer"
        unmeasured = Verdict(reason=f"it was not measured on text, as it has no tokenizer that can be read; {fix}")
        return report if report.measurement else replace(report, verdict=unmeasured)
    written = ModelSource.open_whole(path)
    has_own_kernels = report.check.status == UNVERIFIED
    if not has_own_kernels or text.runs_in_litert:
        report = _measured_in_litert(report, text, text.model.in_file(written), passages, name)
    reply, warnings = _chat(text.model, path) if written.is_container else (None, ())
    report = replace(report, check=replace(report.check, reply=reply), warnings=(*report.warnings, *warnings))
    if report.check.status != UNVERIFIED:
        return report
    if reply is not None:
        return _judged_by_runtime(report, text, path)
    fix = "" if chat.is_installed() or not written.is_container else f"; to let LiteRT-LM judge it, {_INSTALL}"
    if report.language:
        detail = f"only LiteRT-LM has a kernel for {DELTA_RULE}{fix}"
        return _with_check(report, RunCheck(UNVERIFIED, detail, warnings=(f"the output is unverified: {detail}",)))
    return replace(report, verdict=Verdict(reason=f"it was not measured on text, as LiteRT cannot run it{fix}"))


def _measured_in_litert(
    report: Report, text: Text, quantized: LanguageModel, passages: Sequence[Tokens], name: str
) -> Report:
    try:
        score = _score(text, quantized, passages, name)
        asked = None
        if text.tokenizer and quantized.decoder.decode:
            asked = Answers.of(*(answerer(own, text.tokenizer) for own in (quantized, text.reference)))
    except InterpreterError as cause:
        if not text.runs_in_litert:
            raise
        raise CheckError(
            f"{text.model.source.name}: the quantized model fails on text ({cause}), so nothing was written"
        ) from None
    if report.check.status != VERIFIED and quantized.runnable is quantized.graph:
        detail = "it runs in LiteRT with XNNPACK, some layers at a time"
        report = _with_check(report, replace(report.check, status=VERIFIED, detail=detail, warnings=()))
    measurement = score.measurement(_title_of_logits(text.model), text.holds_out)
    verdict = _with_loops(judge(measurement), asked)
    return replace(report, verdict=verdict, measurement=measurement, language=replace(score, answers=asked))


def _judged_by_runtime(report: Report, text: Text, path: Path) -> Report:
    """Judge a container that only LiteRT-LM runs as it is, by the probability that both forms give a text there."""
    whole = text.model.source.whole
    assert whole
    detail = "it runs in LiteRT-LM, which alone has all its kernels"
    report = _with_check(report, replace(report.check, status=VERIFIED, detail=detail, warnings=()))
    if report.language and whole.size > text.memory:  # the runtime would hold all of the original, and a packed copy
        return report
    try:
        if whole.path is None:
            raise InterpreterError("the original is no file")
        files = whole.path, path
        measurement = likelihood_measurement(*(chat.log_likelihoods(own, check_text.halves()) for own in files))
        verdict = judge(measurement)
        if report.language:  # the KL divergence tells more closely how near it stays
            return replace(report, verdict=_worse(report.verdict, verdict))
        asked = Answers.of(*(partial(chat.answer_of, own, answers.LENGTH) for own in reversed(files)))
    except (InterpreterError, ResourceError) as cause:
        reason = f"it was not measured on text, as LiteRT cannot run it, and LiteRT-LM did not score it ({cause})"
        return report if report.language else replace(report, verdict=Verdict(reason=reason))
    return replace(report, verdict=_with_loops(verdict, asked), measurement=measurement)


def _with_check(report: Report, check: RunCheck) -> Report:
    """Return the report with another outcome of the check, and with its warnings for those of the former."""
    kept = (warning for warning in report.warnings if warning not in report.check.warnings)
    return replace(report, check=check, warnings=(*kept, *check.warnings))


def _with_loops(verdict: Verdict, asked: Answers | None) -> Verdict:
    if not (asked and asked.has_new_loops):
        return verdict
    outcome = RUINED if verdict.outcome == RUINED else DEGRADED
    reason = f"{asked}; {verdict.reason}"
    return replace(verdict, outcome=outcome, reason=reason, samples_needed=None, why_no_gate=str(asked))


def _worse(verdict: Verdict, other: Verdict) -> Verdict:
    """Return the other verdict if it shows harm that the first does not."""
    is_worse = other.outcome == RUINED or (other.outcome == DEGRADED and verdict.outcome != DEGRADED)
    return other if is_worse and verdict.outcome != RUINED else verdict


def _title_of_logits(model: LanguageModel) -> str:
    assert model.predictor.logits
    return output_title(model.graph, model.predictor.signature.key, model.predictor.logits)


def _score(text: Text, quantized: LanguageModel, passages: Sequence[Tokens], name: str) -> LanguageScore:
    name += "" if quantized.runnable is quantized.graph else f", with built-in ops for {DELTA_RULE}"
    readings = readings_of(text.model, passages, text.for_fitting)
    return score_language_model(text.reference, quantized, readings, name, text.memory)


def _chat(model: LanguageModel, path: Path) -> tuple[str | None, tuple[str, ...]]:
    """Return LiteRT-LM's reply, or a warning if it refuses the original too. It runs a split cache only on an NPU."""
    original = model.source.whole.path if model.source.whole else None
    if not chat.is_installed() or model.predictor.is_split:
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
