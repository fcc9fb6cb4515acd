"""Warnings about rules that do nothing, and about results that are not what a user would expect."""

from collections.abc import Iterator, Sequence

from ai_quant.algorithms.registry import ALGORITHMS
from ai_quant.base import text
from ai_quant.base.fields import shown
from ai_quant.errors import listing
from ai_quant.litert.model.constants import Cast
from ai_quant.litert.model.graph import Graph, Op
from ai_quant.litert.targets import latency
from ai_quant.numerics import dtypes
from ai_quant.pipeline.calibration.pixel_inputs import has_task_metadata, pixel_warnings
from ai_quant.pipeline.params.plan import Plan
from ai_quant.pipeline.passes.expand import dequantize_weights, integer_weight_type
from ai_quant.recipes.config import RANGE_KEYS, Mode
from ai_quant.recipes.rules import Recipe, Rule, RuleMatches
from ai_quant.recipes.settings import Settings
from ai_quant.recipes.support import NO_WEIGHTS, why_invalid

_READ_PARAMETERS = {*RANGE_KEYS, *(name for algorithm in ALGORITHMS.values() for name in algorithm.parameters)}
SLOWER_FROM = 1.1  # a smaller ratio is within the error of the estimate
_HARDLY_SMALLER = 0.98
_NAMED_SHARE = 1 / 20  # an op is named if it loses this share of the time that the worst one loses
_CPU_NAMES = {latency.AVX2: "an x86 CPU without VNNI", latency.DOT_PRODUCT: "a CPU with int8 dot products"}


def on_rules(graph: Graph, recipe: Recipe, rules: RuleMatches) -> Iterator[str]:
    """Yield a warning for each rule, parameter or custom op of the recipe that this model does not follow."""
    for name in recipe.settings.custom_ops.keys() - {op.title for op in graph.ops("CUSTOM")}:
        yield f"the model has no custom op {shown(name)}; `ai-quant inspect` lists its ops"
    yield from (rule.why for rule in recipe.final_rules if rule.why)
    unmatched = set(map(id, recipe.unmatched(graph)))
    # Rules go by identity, as a recipe may hold the same rule twice.
    winners = {id(match.rule) for match in rules.values()}
    declined = {id(rule): why for match in rules.values() for rule, why in match.declined if why != NO_WEIGHTS}
    counted = set(map(id, recipe.ordered))
    for rule in recipe.rules:
        name = f"{recipe.name}, {rule.title} (regex {shown(rule.regex)}, operation {rule.operation})"
        if id(rule) in unmatched:
            yield f"{name} matches no op; `ai-quant explain` lists the ops and their names"
        elif id(rule) not in counted:
            yield f"{name} is replaced by a later rule with the same regex; give that one another regex to keep both"
        elif id(rule) not in winners and id(rule) in declined:
            why = why_invalid(rule.algorithm_key, rule.op_config, recipe.settings.takes_any_type) or declined[id(rule)]
            yield f"{name} applies to no op ({why}); change its config"
        else:
            for key in _unread_parameters(graph, rule, rules):
                yield f'{name}: {rule.algorithm_key} does not read "{key}"; check its spelling'


def _unread_parameters(graph: Graph, rule: Rule, rules: RuleMatches) -> list[str]:
    """Return the keys of a rule's `algorithm_params` that no built-in algorithm knows."""
    configs = (rule.op_config.weight_tensor_config, rule.op_config.activation_tensor_config)
    unread = {key for config in configs if config for key in config.algorithm_params} - _READ_PARAMETERS
    if not unread or rule.mode is Mode.FLOAT:
        return []
    if any(rules[op.id].rule is rule and rules[op.id].plugin_for(op) for op in graph.ops()):
        return []  # a user's function may read them
    return sorted(unread)


def on_result(plan: Plan, quantized: Graph, old_bytes: int, new_bytes: int) -> Iterator[str]:
    """Yield a warning if the result gains nothing, grows, or is one that MediaPipe refuses or misreads."""
    changed = [op for op in plan.ops.values() if op.mode is not Mode.FLOAT]
    if all(op.op.is_boundary for op in changed):
        yield "only the inputs and outputs are quantized, and no op is; see `ai-quant explain`"
    weights = [plan.graph.tensors[op.op.inputs[slot.position]].data for op in changed for slot in op.formats]
    if all(op.mode is Mode.FLOAT16 for op in changed) and all(isinstance(data, Cast) for data in weights):
        yield "the weights were float16 already, so nothing is gained; use an int8 recipe"
    if new_bytes > old_bytes:
        cause = "its weights are few, sparse or already compressed, and scales take room"
        yield f"the file grows from {text.size(old_bytes)} to {text.size(new_bytes)}: {cause}"
    if has_task_metadata(quantized):
        yield from _on_mediapipe(plan.graph, quantized)


def on_integer_weights(original: Graph, is_language_model: bool, old_bytes: int, new_bytes: int) -> Iterator[str]:
    """Yield a warning if a language model is hardly smaller, as its weights were quantized before."""
    if is_language_model and new_bytes > _HARDLY_SMALLER * old_bytes and (stored := integer_weight_type(original)):
        yield f"little is gained, as most weights were {stored} already; {what_shrinks(stored, True)}"


def what_shrinks(stored: str, is_language_model: bool) -> str:
    """Name the way to a smaller file than one whose weights have the integer type `stored`."""
    if dtypes.bits(stored) <= 4:
        return "keep it, or start from the float or int8 model"
    if is_language_model:
        return "for a smaller file use -r llm_wi4, or `ai-quant tune --max-size`"
    return "for a smaller file use an int4 recipe, such as dynamic_wi4_afp32"


def _on_mediapipe(original: Graph, quantized: Graph) -> Iterator[str]:
    def new_types(before: Sequence[int], after: Sequence[int]) -> set[str]:
        pairs = zip(before, after, strict=True)
        return {quantized.tensors[new].dtype for old, new in pairs if original.tensors[old].is_float} - {"float32"}

    old, new = original.subgraphs[0], quantized.subgraphs[0]
    if new_types(old.inputs, new.inputs) - {"uint8"}:
        yield "the model has task metadata, but MediaPipe refuses signed integer inputs; for it, pass --io float"
    elif new_types(old.outputs, new.outputs):
        yield "the model has task metadata, but most MediaPipe tasks refuse integer outputs; for them, keep those float"
    yield from pixel_warnings(original, quantized)


def on_latency(original: Graph, quantized: Graph, settings: Settings) -> Iterator[str]:
    """Yield a warning if the result is estimated to be slower than float, on the recipe's CPU or else on this one."""
    cost = settings.cost
    if cost is None:
        return
    seconds = {op: cost.op_seconds(quantized, op) for op in quantized.ops()}
    before = latency.CALL_SECONDS + cost.model_seconds(dequantize_weights(original))
    ratio = (latency.CALL_SECONDS + sum(seconds.values())) / before
    if ratio < SLOWER_FROM:
        return
    lost = {op: time - _seconds_as_float(quantized, op, cost) for op, time in seconds.items()}
    ranked = sorted(lost, key=lambda op: -lost[op])
    slow = [op for op in ranked if lost[op] >= lost[ranked[0]] * _NAMED_SHARE] or ranked[:1]
    names = listing(map(quantized.describe, slow), 3)
    yield (
        f"it is slower than float on {_CPU_NAMES[cost.cpu]}, by an estimated {ratio:.1f} times, because of "
        f"{text.tally(op.title for op in slow)} (most of all {names}); "
        "measure it with `ai-quant compare`, and for speed use the auto recipe"
    )


def _seconds_as_float(graph: Graph, op: Op, cost: latency.CostModel) -> float:
    return 0 if op.kind in ("QUANTIZE", "DEQUANTIZE") else cost.op_seconds(graph, op, latency.FLOAT)
