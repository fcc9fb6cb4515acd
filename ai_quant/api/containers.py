"""Quantize or explain the models of a .litertlm container one by one, each under the recipe for its model type."""

import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ai_quant.base.files import open_for_writing
from ai_quant.base.progress import track
from ai_quant.errors import DataError, NothingToQuantizeError, QuantizationWarning, listing, suggest
from ai_quant.model.constants import COPY_BYTES
from ai_quant.model.container import MODEL, Section, write_container
from ai_quant.model.source import ModelSource
from ai_quant.recipes.library import AUTO, DEFAULT_SECTION, RecipeLike, load_sections
from ai_quant.recipes.rules import Recipe
from ai_quant.report.explanation import Explanation
from ai_quant.report.report import Report
from ai_quant.report.sections import KEPT, SectionResult, explanation_of, report_of


@dataclass(frozen=True, eq=False)
class ContainerJob:
    """`data` and `stats` are those of one model, or a dictionary of them by model type."""

    source: ModelSource
    recipe: RecipeLike | None
    data: Any = None
    stats: Any = None
    settings: Mapping[str, Any] | None = None

    def explain(self, explain_model: Callable[..., Explanation]) -> Explanation:
        results = [
            SectionResult(section, self._call(explain_model, section))
            if section in self._chosen
            else self._passed_by(section)
            for section in self.source.container.sections
        ]
        return explanation_of(self.source, results, list(self._unused_keys()))

    def write(self, quantize_model: Callable[..., Any], path: Path) -> tuple[dict[str, Any], Report]:
        """Write the container to `path`, and return the recipe that gives it again, and the report."""
        container, refusals = self.source.container, []
        results = {section: self._passed_by(section) for section in container.sections}
        recipes: dict[str, Any] = {section.model_type or DEFAULT_SECTION: None for section in container.models}
        fingerprints = []

        def pieces_of(section: Section) -> Iterator[memoryview]:
            if section in self._chosen:
                # The interpreter checks only a model that is a file of its own.
                with tempfile.TemporaryDirectory(".partial", ".ai_quant_", path.parent) as folder:
                    try:
                        result = self._call(quantize_model, section, output=Path(folder, "section.tflite"))
                    except NothingToQuantizeError as cause:
                        refusals.append(str(cause))
                        results[section] = SectionResult(section, note=f"{KEPT}, as it has nothing to quantize")
                    else:
                        results[section] = SectionResult(section, result.report)
                        recipes[section.model_type or DEFAULT_SECTION] = result.recipe
                        fingerprints.append(ModelSource.open(result.path).fingerprint)
                        with result.path.open("rb") as model:
                            pieces = iter(lambda: model.read(COPY_BYTES), b"")
                            yield from track(pieces, "copying", "piece", -(-result.path.stat().st_size // COPY_BYTES))
                        return
            yield from self.source.section(section).pieces()

        if not self._chosen:
            types = listing((section.model_type or DEFAULT_SECTION for section in container.models), 8)
            fix = f"give one to {types}" if types else "it holds no TFLite model"
            raise NothingToQuantizeError(f"{self.source.name}: no model in it has a recipe; {fix}")
        with open_for_writing(path) as file:
            write_container(container, file, pieces_of, lambda: " ".join(fingerprints))
        if not fingerprints:
            raise NothingToQuantizeError(refusals[0])
        notes = [*self._unused_keys(), *refusals]
        return recipes, report_of(self.source, path.stat().st_size, list(results.values()), notes)

    @cached_property
    def _recipes(self) -> dict[str, Recipe | None]:
        loaded = load_sections(AUTO if self.recipe is None else self.recipe, options=self.settings)
        return {key.lower(): recipe for key, recipe in loaded.items()}

    @cached_property
    def _chosen(self) -> dict[Section, Recipe]:
        default = self._recipes.get(DEFAULT_SECTION)
        found = ((s, self._recipes.get((s.model_type or "").lower(), default)) for s in self.source.container.models)
        return {section: recipe for section, recipe in found if recipe is not None}

    def _call(self, function: Callable[..., Any], section: Section, **options: Any) -> Any:
        data, stats = (self._share_of(section, given) for given in (self.data, self.stats))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", QuantizationWarning)  # the container's report repeats them
            return function(self.source.section(section), self._chosen[section], data, stats=stats, **options)

    def _share_of(self, section: Section, given: Any) -> Any:
        if given is None:
            return None
        types = {model.model_type for model in self.source.container.models}
        if isinstance(given, dict) and given and given.keys() <= types:
            return given.get(section.model_type)
        takers = [other for other, recipe in self._chosen.items() if recipe.needs_calibration] or list(self._chosen)
        if len(takers) > 1:
            names = listing(map(self.source.container.selector, takers))
            raise DataError(
                f"{self.source.name}: the samples or statistics could be for any of {names}; map a recipe that "
                "needs them to one model type only, or in Python pass a dictionary of them by model type"
            )
        return given if section in takers else None

    def _passed_by(self, section: Section) -> SectionResult:
        return SectionResult(section, note=f"{KEPT}, as it has no recipe" if section.kind == MODEL else KEPT)

    def _unused_keys(self) -> Iterator[str]:
        types = [section.model_type.lower() for section in self.source.container.models if section.model_type]
        for key in self._recipes:
            if key not in (*types, DEFAULT_SECTION):
                fix = suggest(key, [*types, DEFAULT_SECTION])
                yield f'the recipe for "{key}" matches no model of the container; {fix}'
