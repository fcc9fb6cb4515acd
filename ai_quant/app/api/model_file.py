"""A file as the list of its models, each with its recipe and its data. A .tflite has one, and a container several."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from ai_quant.algorithms.registry import AlgorithmName
from ai_quant.app.api.inputs import read_recipe, with_defaults
from ai_quant.app.api.programs import with_program
from ai_quant.errors import DataError, ModelError, RecipeError, listing, suggest
from ai_quant.litert.model.sections import Section
from ai_quant.litert.model.source import ModelSource
from ai_quant.litert.ops.decoder import find_decoder
from ai_quant.pipeline.job import Job
from ai_quant.recipes.config import Mode
from ai_quant.recipes.library import AUTO, DEFAULT_SECTION, RecipeLike, load_sections
from ai_quant.recipes.rules import Recipe
from ai_quant.recipes.settings import Settings

if TYPE_CHECKING:
    from ai_quant.language.text import Text


@dataclass(frozen=True, eq=False)
class Part:
    """One model that has a recipe."""

    job: Job
    recipe: Recipe
    section: Section | None = None
    reads_text: bool = False  # it is a decoder or its embedder, so the check on text judges it


@dataclass(frozen=True, eq=False)
class ModelFile:
    """The parts of a file that are to be quantized. Its other sections are kept."""

    source: ModelSource
    parts: tuple[Part, ...]
    text: "Text | None" = None
    warnings: tuple[str, ...] = ()
    notes: Mapping[Section, str] = field(default_factory=dict)  # why a model is kept, though there is a recipe


def open_file(
    source: ModelSource,
    recipe: RecipeLike | None,
    data: Any,
    stats: Any,
    settings: Mapping[str, Any],
    strict: bool = False,
    text: "Text | None" = None,
) -> ModelFile:
    """Give each model its recipe. `data` and `stats` are those of one model, or a dictionary of them by model type."""
    if source.is_container:
        return _Container(source, recipe, data, settings, text).file(stats, strict)
    loaded = read_recipe(recipe, settings)
    job, text = open_job(source, loaded, data, stats, strict, text)
    return ModelFile(source, (Part(job, loaded, reads_text=text is not None),), text)


def open_job(
    source: ModelSource, recipe: Recipe, data: Any, stats: Any = None, strict: bool = False, text: "Text | None" = None
) -> tuple[Job, "Text | None"]:
    """Return the job of one model, and its text if it is a language model and the data is no arrays."""
    job = with_program(Job.for_recipe(source, recipe, data, stats, strict), recipe)
    if text is None and job.driver is None and find_decoder(job.original, job.state):
        from ai_quant.language.model import LanguageModel
        from ai_quant.language.text import Text

        text = Text.of(LanguageModel.of(source, job.original, job.state), data, recipe.settings.working_memory)
    return (job.driven_by(text) if text else job), text


class _Container:
    """Deals recipes and data out to the models of a container. Text goes to the decoder."""

    def __init__(
        self,
        source: ModelSource,
        recipe: RecipeLike | None,
        data: Any,
        settings: Mapping[str, Any],
        text: "Text | None",
    ) -> None:
        from ai_quant.language.model import LanguageModel
        from ai_quant.language.side_models import AUXILIARY_TYPE
        from ai_quant.language.text import Text

        self._source = source
        self._data = data
        models = source.container.models
        loaded = load_sections(AUTO if recipe is None else recipe, options=settings)
        self._recipes = {key.lower(): own for key, own in loaded.items()}
        default = self._recipes.get(DEFAULT_SECTION)
        recipes = {section: self._recipes.get((section.model_type or "").lower(), default) for section in models}
        self._chosen = {section: with_defaults(own) for section, own in recipes.items() if own is not None}
        try:
            language = text.model if text else LanguageModel.open(source)
        except ModelError:  # a damaged model is refused later, and only if it has a recipe
            language = None
        selector = language and language.source.selector
        self._decoder = next((s for s in models if language and source.container.selector(s) == selector), None)
        embedders = {own.source.selector: own for own in language.embedders.values()} if language else {}
        self._embedders = {s: embedders[key] for s in models if (key := source.container.selector(s)) in embedders}
        if language and language.predictor.is_split and AUXILIARY_TYPE not in self._recipes:  # it has no weights
            self._chosen = {s: own for s, own in self._chosen.items() if s.model_type != AUXILIARY_TYPE}
        own_settings = self._chosen[self._decoder].settings if self._decoder in self._chosen else Settings()
        own_data = data.get(self._decoder.model_type) if self._decoder and self._is_by_type(data) else data
        self._text = text or Text.of(language, own_data, own_settings.working_memory)
        self._unjudged = [section for section in self._chosen if self._is_beyond_text(section)]
        self._chosen = {section: own for section, own in self._chosen.items() if section not in self._unjudged}

    def file(self, stats: Any, strict: bool) -> ModelFile:
        from ai_quant.app.report.sections import UNJUDGED

        warnings = *self._source.warnings, *self._unused_keys(), *self._without_text()
        parts = []
        for section in self._chosen:
            recipe = self._recipe_of(section)
            shares = self._share_of(section, self._data), self._share_of(section, stats, is_data=False)
            job = Job.for_recipe(self._source.section(section), recipe, *shares, strict)
            if self._text and section is self._decoder:
                job = job.driven_by(self._text)
            elif job.data is not None:
                job = with_program(job, recipe)
            parts.append(Part(job, recipe, section, self._text is not None and self._is_fed_by_runtime(section)))
        return ModelFile(self._source, tuple(parts), self._text, warnings, dict.fromkeys(self._unjudged, UNJUDGED))

    def _without_text(self) -> Iterator[str]:
        """Yield a warning for a chat model that text cannot reach, or raise if the user gave text."""
        from ai_quant.language.documents import is_text
        from ai_quant.language.model import DECODER_TYPE, why_no_text

        for section in (own for own in self._chosen if own.model_type == DECODER_TYPE and not self._decoder):
            source = self._source.section(section)
            if (self._data is None or is_text(self._data)) and (why := why_no_text(source)):
                if self._data is not None:
                    raise DataError(f"{source.name}: it cannot read text, as {why}; pass arrays, or no data")
                yield f"the decoder is neither fitted to text nor measured on it, as {why}"

    def _is_beyond_text(self, section: Section) -> bool:
        """Tell whether a recipe that goes by text has met, unasked, a model that text does not reach.

        A vision or audio encoder would be fitted to noise, and nothing could tell what that does to the answers.
        """
        from ai_quant.language.model import DECODER_TYPE

        recipe, model_type = self._chosen[section], (section.model_type or "").lower()
        is_fitted = any(rule.algorithm_key == AlgorithmName.LAYERWISE_FEEDBACK for rule in recipe.ordered)
        is_chat_model = self._decoder or any(own.model_type == DECODER_TYPE for own in self._source.container.models)
        is_text = self._is_fed_by_runtime(section) or model_type == DECODER_TYPE or model_type.endswith("_embedder")
        is_named = model_type in self._recipes or (self._is_by_type(self._data) and section.model_type in self._data)
        return bool(is_chat_model) and (recipe.is_auto or is_fitted) and not (is_text or is_named)

    def _is_by_type(self, given: Any) -> bool:
        types = {model.model_type for model in self._source.container.models}
        return isinstance(given, dict) and bool(given) and given.keys() <= types

    def _is_fed_by_runtime(self, section: Section) -> bool:
        return section is self._decoder or section in self._embedders

    def _recipe_of(self, section: Section) -> Recipe:
        """Return a model's recipe, with float inputs and outputs where LiteRT-LM fills masks and reads logits."""
        recipe = self._chosen[section]
        if self._decoder in self._chosen and section is not self._decoder:
            recipe = recipe.without_kv_cache()
        if not self._is_fed_by_runtime(section):
            return recipe
        if recipe.settings.has_integer_io or recipe.settings.target.integer_only:
            raise RecipeError(
                f"{self._source.section(section).name}: LiteRT-LM feeds a float mask and reads float logits, so the "
                "inputs and outputs cannot be integers; leave out --io and --target, or name this model alone"
            )
        recipe = recipe.sharing_constants()
        is_static = any(rule.mode is Mode.STATIC for rule in recipe.ordered)
        return replace(recipe, settings=replace(recipe.settings, io=("float",))) if is_static else recipe

    def _share_of(self, section: Section, given: Any, is_data: bool = True) -> Any:
        """Return the part of the data or the statistics that is meant for one model."""
        if given is None:
            return None
        container = self._source.container
        if self._is_by_type(given):
            return given.get(section.model_type)
        if section is self._decoder and (self._text or not is_data):
            return given
        if self._text and is_data:
            is_calibrated = section in self._embedders and self._chosen[section].needs_calibration
            has_samples = is_calibrated and self._text.path
            return partial(self._text.embedder_samples, self._embedders[section]) if has_samples else None
        if self._decoder and not is_data:
            return None
        takers = [other for other, recipe in self._chosen.items() if recipe.needs_calibration] or list(self._chosen)
        if len(takers) > 1:
            raise DataError(
                f"{self._source.name}: the samples or statistics could be for any of "
                f"{listing(map(container.selector, takers))}; map a recipe that needs them to one model type only, "
                "or in Python pass a dictionary of them by model type"
            )
        return given if section in takers else None

    def _unused_keys(self) -> Iterator[str]:
        """Yield a warning for each recipe whose key names no model of the container."""
        types = [section.model_type.lower() for section in self._source.container.models if section.model_type]
        for key in self._recipes:
            if key not in (*types, DEFAULT_SECTION):
                fix = suggest(key, [*types, DEFAULT_SECTION])
                yield f'the recipe for "{key}" matches no model of the container; {fix}'
