"""Quantize or explain the models of a .litertlm container one by one, each under the recipe for its model type."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ai_quant.base.files import open_for_writing
from ai_quant.base.progress import track
from ai_quant.base.scratch import scratch_folder
from ai_quant.errors import DataError, NothingToQuantizeError, QuantizationWarning, listing, suggest
from ai_quant.model.constants import COPY_BYTES
from ai_quant.model.container import MODEL, Section, write_container
from ai_quant.model.source import ModelSource
from ai_quant.recipes.library import AUTO, DEFAULT_SECTION, RecipeLike, load_sections
from ai_quant.recipes.rules import Recipe
from ai_quant.report.explanation import Explanation
from ai_quant.report.report import Report
from ai_quant.report.sections import KEPT, SectionResult, explanation_of, report_of


class ContainerJob:
    """A container with the recipe for each of its models.

    `data` and `stats` are those of one model, or a dictionary of them by model type.
    """

    def __init__(
        self, source: ModelSource, recipe: RecipeLike | None, data: Any, stats: Any, settings: Mapping[str, Any]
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
                try:
                    result = self._call(quantize_model, section, output=Path(folder, "section.tflite"))
                except NothingToQuantizeError as cause:
                    refusals.append(str(cause))
                    results[section] = SectionResult(section, note=f"{KEPT}, as it has nothing to quantize")
                    yield from self.source.section(section).pieces()
                    return
                results[section] = SectionResult(section, result.report)
                recipes[section.model_type or DEFAULT_SECTION] = result.recipe
                fingerprints.append(ModelSource.open(result.path).fingerprint)
                yield from _pieces_of_file(result.path)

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

    def _call(self, function: Callable[..., Any], section: Section, **options: Any) -> Any:
        """Call `quantize` or `explain` on one model, with its own recipe, data and statistics."""
        data = self._share_of(section, self.data)
        stats = self._share_of(section, self.stats)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", QuantizationWarning)  # the container's report repeats them
            return function(self.source.section(section), self._chosen[section], data, stats=stats, **options)

    def _share_of(self, section: Section, given: Any) -> Any:
        """Return the part of the data or the statistics that is meant for one model."""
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

    def _kept(self, section: Section) -> SectionResult:
        return SectionResult(section, note=f"{KEPT}, as it has no recipe" if section.kind == MODEL else KEPT)

    def _unused_keys(self) -> Iterator[str]:
        """Yield a warning for each recipe whose key names no model of the container."""
        types = [section.model_type.lower() for section in self.source.container.models if section.model_type]
        for key in self._recipes:
            if key not in (*types, DEFAULT_SECTION):
                fix = suggest(key, [*types, DEFAULT_SECTION])
                yield f'the recipe for "{key}" matches no model of the container; {fix}'


def _pieces_of_file(path: Path) -> Iterator[memoryview]:
    count = math.ceil(path.stat().st_size / COPY_BYTES)
    with path.open("rb") as file:
        pieces = iter(lambda: file.read(COPY_BYTES), b"")
        yield from track((memoryview(piece) for piece in pieces), "copying", "piece", count)
