"""Quantize or explain the models of a .litertlm container one by one, each under the recipe for its model type."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ai_quant.app.api.language import with_language_check
from ai_quant.app.report.explanation import Explanation
from ai_quant.app.report.report import Report
from ai_quant.app.report.sections import KEPT, SectionResult, explanation_of, report_of
from ai_quant.base.files import open_for_writing
from ai_quant.base.progress import track
from ai_quant.base.scratch import scratch_folder
from ai_quant.errors import DataError, ModelError, NothingToQuantizeError, RecipeError, listing, suggest
from ai_quant.language.model import EMBEDDER_TYPE, LanguageModel
from ai_quant.language.text import Text
from ai_quant.litert.model.constants import COPY_BYTES
from ai_quant.litert.model.container import MODEL, Section, write_container
from ai_quant.litert.model.source import ModelSource
from ai_quant.recipes.config import Mode
from ai_quant.recipes.library import AUTO, DEFAULT_SECTION, RecipeLike, load_sections
from ai_quant.recipes.rules import Recipe
from ai_quant.recipes.settings import Settings


class ContainerJob:
    """A container with the recipe for each of its models.

    `data` and `stats` are those of one model, or a dictionary of them by model type. Text goes to the decoder.
    """

    def __init__(
        self,
        source: ModelSource,
        recipe: RecipeLike | None,
        data: Any,
        stats: Any,
        settings: Mapping[str, Any],
        text: Text | None = None,
    ) -> None:
        self.source = source
        self.data = data
        self.stats = stats
        loaded = load_sections(AUTO if recipe is None else recipe, options=settings)
        self._recipes = {key.lower(): own for key, own in loaded.items()}
        self._chosen: dict[Section, Recipe] = {}  # the models that have a recipe
        for section in source.container.models:
            own = self._recipes.get((section.model_type or "").lower(), self._recipes.get(DEFAULT_SECTION))
            if own is not None:
                self._chosen[section] = own
        self._language = text.model if text else _language_model(source)
        self._decoder = next((s for s in source.container.models if self._is_decoder(s)), None)
        own_settings = self._chosen[self._decoder].settings if self._decoder in self._chosen else Settings()
        self._text = text or Text.of(self._language, data, own_settings.memory)

    def explain(self, explain_model: Callable[..., Explanation]) -> Explanation:
        """Explain each model that has a recipe, and list the sections that are kept."""
        results = []
        for section in self.source.container.sections:
            if section in self._chosen:
                results.append(SectionResult(section, self._call(explain_model, section)))
            else:
                results.append(self._kept(section))
        return explanation_of(self.source, results, list(self._unused_keys()))

    def write(self, quantize_model: Callable[..., Any], path: Path) -> tuple[dict[str, Any], Report]:
        """Write the container to `path`, and return the recipe that gives it again, and the report."""
        container = self.source.container
        results = {section: self._kept(section) for section in container.sections}
        recipes: dict[str, Any] = {section.model_type or DEFAULT_SECTION: None for section in container.models}
        refusals = []
        fingerprints = []

        def pieces_of(section: Section) -> Iterator[memoryview]:
            if section not in self._chosen:
                yield from self.source.section(section).pieces()
                return
            # The interpreter checks only a model that is a file of its own.
            with scratch_folder(path.parent) as folder:
                output = Path(folder, "section.tflite")
                text = self._text if section is self._decoder else None
                try:
                    recipe, report = self._call(quantize_model, section, output=output, text=text)
                except NothingToQuantizeError as cause:
                    refusals.append(str(cause))
                    results[section] = SectionResult(section, note=f"{KEPT}, as it has nothing to quantize")
                    yield from self.source.section(section).pieces()
                    return
                results[section] = SectionResult(section, report)
                recipes[section.model_type or DEFAULT_SECTION] = recipe
                fingerprints.append(ModelSource.open(output).fingerprint)
                yield from _pieces_of_file(output)

        if not self._chosen:
            types = listing((section.model_type or DEFAULT_SECTION for section in container.models), 8)
            fix = f"give one to {types}" if types else "it holds no TFLite model"
            raise NothingToQuantizeError(f"{self.source.name}: no model in it has a recipe; {fix}")
        with open_for_writing(path) as file:
            write_container(container, file, pieces_of, lambda: " ".join(fingerprints))
        if not fingerprints:
            raise NothingToQuantizeError(refusals[0])
        if self._text:
            results |= self._checked_on_text(self._text, results, path)
        notes = [*self._unused_keys(), *refusals]
        return recipes, report_of(self.source, path.stat().st_size, list(results.values()), notes)

    def _call(self, function: Callable[..., Any], section: Section, **options: Any) -> Any:
        """Call `quantize` or `explain` on one model, with its own recipe, data and statistics."""
        data = self._share_of(section, self.data)
        stats = self._share_of(section, self.stats)
        return function(self.source.section(section), self._recipe_of(section), data, stats=stats, **options)

    def _checked_on_text(
        self, text: Text, results: Mapping[Section, SectionResult], path: Path
    ) -> dict[Section, SectionResult]:
        """Run the written decoder with the written embedder. What that shows holds for both."""
        sections = [s for s in results if results[s].result and self._is_fed_by_runtime(s)]
        if not sections:
            return {}
        first = self._decoder if self._decoder in sections else sections[0]
        assert first
        checked = with_language_check(results[first].result, text, path)
        changed = {first: SectionResult(first, checked)}
        for section in sections:
            if section is not first and checked.verdict.language:
                report = results[section].result
                verdict = replace(report.verdict, assessment=checked.verdict.assessment)
                changed[section] = SectionResult(section, replace(report, verdict=verdict))
        return changed

    def _is_decoder(self, section: Section) -> bool:
        return self._language is not None and self._language.source.selector == self.source.container.selector(section)

    def _is_fed_by_runtime(self, section: Section) -> bool:
        return self._language is not None and (section is self._decoder or section.model_type == EMBEDDER_TYPE)

    def _recipe_of(self, section: Section) -> Recipe:
        """Return a model's recipe, with float inputs and outputs where LiteRT-LM fills masks and reads logits."""
        recipe = self._chosen[section]
        if not self._is_fed_by_runtime(section):
            return recipe
        if recipe.settings.has_integer_io or recipe.settings.target.integer_only:
            raise RecipeError(
                f"{self.source.section(section).name}: LiteRT-LM feeds a float mask and reads float logits, so the "
                "inputs and outputs cannot be integers; leave out --io and --target, or name this model alone"
            )
        is_static = any(rule.mode is Mode.STATIC for rule in recipe.ordered)
        return replace(recipe, settings=replace(recipe.settings, io=("float",))) if is_static else recipe

    def _share_of(self, section: Section, given: Any) -> Any:
        """Return the part of the data or the statistics that is meant for one model."""
        if given is None:
            return None
        types = {model.model_type for model in self.source.container.models}
        if isinstance(given, dict) and given and given.keys() <= types:
            return given.get(section.model_type)
        if self._language and section is self._decoder and (self._text or given is self.stats):
            return given
        if self._text and given is self.data:
            is_calibrated = section.model_type == EMBEDDER_TYPE and self._chosen[section].needs_calibration
            return self._text.embedder_samples if is_calibrated and self._text.path else None
        if self._language and given is self.stats:
            return None
        takers = [other for other, recipe in self._chosen.items() if recipe.needs_calibration] or list(self._chosen)
        if len(takers) > 1:
            names = listing(map(self.source.container.selector, takers))
            raise DataError(
                f"{self.source.name}: the samples or statistics could be for any of {names}; map a recipe that "
                "needs them to one model type only, or in Python pass a dictionary of them by model type"
            )
        return given if section in takers else None

    def _kept(self, section: Section) -> SectionResult:
        return SectionResult(section, note=f"{KEPT}, as it has no recipe" if section.kind == MODEL else KEPT)

    def _unused_keys(self) -> Iterator[str]:
        """Yield a warning for each recipe whose key names no model of the container."""
        types = [section.model_type.lower() for section in self.source.container.models if section.model_type]
        for key in self._recipes:
            if key not in (*types, DEFAULT_SECTION):
                fix = suggest(key, [*types, DEFAULT_SECTION])
                yield f'the recipe for "{key}" matches no model of the container; {fix}'


def _language_model(whole: ModelSource) -> LanguageModel | None:
    """Return the container's language model. A damaged one is refused later, and only if it has a recipe."""
    try:
        return LanguageModel.open(whole)
    except ModelError:
        return None


def _pieces_of_file(path: Path) -> Iterator[memoryview]:
    count = math.ceil(path.stat().st_size / COPY_BYTES)
    with path.open("rb") as file:
        pieces = iter(lambda: file.read(COPY_BYTES), b"")
        yield from track((memoryview(piece) for piece in pieces), "copying", "piece", count)
