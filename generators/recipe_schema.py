"""The JSON Schema of recipes. Its keys and choices come from the parser's own tables."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from ai_quant.algorithms.registry import ALGORITHMS, AlgorithmName
from ai_quant.model.schema import OP_NAMES
from ai_quant.numerics import quantized_types
from ai_quant.ops.table import OPS
from ai_quant.recipes import config, qdq, quant_spec, settings
from ai_quant.recipes.overrides import SCALES_FORMAT, SCALES_VERSION
from ai_quant.recipes.parsing import MAX_RULES, OPERATIONS, RULE_KEYS
from ai_quant.recipes.support import operation_name
from ai_quant.targets import target

Schema = dict[str, Any]
TEXT, FLAG, NUMBER, WHOLE = ({"type": name} for name in ("string", "boolean", "number", "integer"))
COUNT = {**WHOLE, "minimum": 0}


def recipe_schema() -> Schema:
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": f"ai_quant recipe, version {settings.FORMAT_VERSION}",
        "description": "A list of rules, one rule, the object form, or a map from a container's sections to those.",
        "anyOf": [_ref("recipe"), _ref("sections")],
        "$defs": {
            "recipe": {"anyOf": [_ref("rules"), _ref("rule"), _ref("object_form")]},
            "rules": {**_list(_ref("rule")), "maxItems": MAX_RULES},
            "sections": {
                **_map({"anyOf": [_ref("recipe"), TEXT, {"type": "null"}]}),
                "description": "By model type of a .litertlm file, or `default`. null keeps a section as it is.",
                "propertyNames": {"not": _enum((*RULE_KEYS, "rules", "version"))},
                "minProperties": 1,
            },
            "object_form": _object_form(),
            "rule": _rule(),
            "op_config": _op_config(),
            "tensor_config": _tensor_config(),
            "overrides": _map(
                _form(convert=_one_or_list({**_form(consumers=_one_or_list(TEXT)), "required": ["type"]}))
            ),
            "operands": {**_map(_operand()), "propertyNames": {"pattern": "^[0-9]{1,5}$"}},
            "target": _target(),
            "op_name": _enum(OP_NAMES.values()),
        },
    }


def _object_form() -> Schema:
    scales = _object(
        {"format": {"const": SCALES_FORMAT}, "version": {"const": SCALES_VERSION}, "tensors": _ref("overrides")},
        *("format", "version", "tensors"),
    )
    described = {
        "masks": (_enum(settings.MASK_MODES), "Where huge negative constants are bounded."),
        "mask_floor": ({**NUMBER, "minimum": -1e9, "exclusiveMaximum": 0}, "The value that replaces them."),
        "rewrites": (_enum(target.REWRITE_MODES), "Which slow int8 ops give way to equivalents."),
        "state": (_map(TEXT), "From an input to the output that feeds it in the next call."),
        "target": ({"anyOf": [TEXT, _ref("target")]}, f"{', '.join(target.builtin_targets())}, a path, or a target."),
        "cpu": (_enum(settings.CPUS), "The kind of CPU whose latency auto, tune and the warnings go by."),
        "hold_out": (FLAG, "Calibration skips a quarter of the samples, on which tune checks its result."),
        "adjust_convolutions": (FLAG, "Cut off the rows and columns that strided windows never reach."),
        "format": (_enum(settings.FORMATS), "Integer ops, or float ops between QUANTIZE and DEQUANTIZE."),
        "qdq": (_qdq(), "The options of the QDQ form."),
        "overrides": (_one_or_list({"anyOf": [TEXT, scales, _ref("overrides")]}), "By tensor name, or paths of files."),
        "custom_ops": (
            _map({**_object({"inputs": _ref("operands"), "outputs": _ref("operands")}), "minProperties": 1}),
            "By the name of a custom op, a spec per operand index.",
        ),
        "export_only": (FLAG, "Allow forms that LiteRT cannot run. The result is then unverified."),
        "bias_scale_factor": ({**NUMBER, "minimum": 2**-16, "maximum": 2**16}, "Multiplies bias scales, for export."),
        "recovery": (
            {"anyOf": [_enum((settings.BEST, "none")), _one_or_list(_enum(settings.RECOVERY_STEPS))]},
            "The steps that win back accuracy from samples, or best to choose them by measuring.",
        ),
        "effort": (_enum(settings.EFFORTS), "How long the searches of auto, best and tune go on."),
        "memory": ({"type": ["number", "string"]}, "What data-aware algorithms may work in: bytes, or such as 2GB."),
    }
    own = {key: {**schema, "description": text} for key, (schema, text) in described.items()}
    rules = {"anyOf": [_ref("recipe"), TEXT], "description": "Rules, or the name or the path of another recipe."}
    frame = {"$schema": TEXT, "version": {"const": settings.FORMAT_VERSION}, "description": TEXT, "rules": rules}
    return _object(frame | _fields_of(settings.Settings, own), "version", "rules")


def _rule() -> Schema:
    return {
        "type": "object",
        "properties": {
            "regex": {**TEXT, "description": "Searched in the names of an op's outputs, each followed by a semicolon."},
            "after": {**TEXT, "description": "Only the ops that depend on the tensor of this name."},
            "operation": _enum((*OPERATIONS, "TRANSPOSE_CONV")),
            "algorithm_key": _enum(AlgorithmName),
            "op_config": {"description": "Ignored under no_quantize."},
            "description": TEXT,
        },
        "required": ["operation", "algorithm_key"],
        "anyOf": [{"required": ["regex"]}, {"required": ["after"]}],
        "if": {"properties": {"algorithm_key": {"const": AlgorithmName.NO_QUANTIZE.value}}},
        "else": {"properties": {"op_config": _ref("op_config")}, "required": ["op_config"]},
    }


def _op_config() -> Schema:
    keys = {
        "activation_tensor_config": {"anyOf": [_ref("tensor_config"), {"type": "null"}]},
        "weight_tensor_config": _ref("tensor_config"),
        "compute_precision": _enum(config.ComputePrecision),
        "explicit_dequantize": FLAG,
        "skip_checks": FLAG,
        "min_weight_elements": COUNT,
    }
    return _object(_fields_of(config.OpQuantizationConfig, keys), "weight_tensor_config")


def _tensor_config() -> Schema:
    parameters: dict[str, Schema] = {
        name: COUNT if kind is int else {**NUMBER, "minimum": 0}
        for algorithm in ALGORITHMS.values()
        for name, kind in algorithm.parameters.items()
    }
    percentile = {**NUMBER, "exclusiveMinimum": 50, "maximum": 100}
    parameters |= _exactly(config.RANGE_KEYS, {"range_method": _enum(config.RangeMethod), "percentile": percentile})
    keys: dict[str, Schema] = {
        "num_bits": {"enum": list(config.BIT_WIDTHS)},
        "symmetric": FLAG,
        "granularity": _enum((*config.QuantGranularity, "BLOCKWISE")),
        "dtype": _enum(config.TensorDataType),
        "algorithm_params": {"type": "object", "properties": parameters},
    }
    # The peer's recipes have these beside a tensor config's own keys.
    older = {"block_size": {"enum": [0, *config.BLOCK_SIZES]}, "channel_wise": FLAG, **parameters}
    return {
        **_object(_fields_of(config.TensorQuantizationConfig, keys) | older, "num_bits"),
        "if": {"properties": {"granularity": {"const": "BLOCKWISE"}}, "required": ["granularity"]},
        "then": {"properties": {"block_size": {"minimum": 1}}, "required": ["block_size"]},
    }


def _qdq() -> Schema:
    weighted = [name for kind, spec in OPS.items() if spec.weight for name in (kind, operation_name(kind))]
    keys = {
        **{name: _enum(choices) for name, choices in qdq.CHOICES.items()},
        "no_output_pair": _one_or_list({"anyOf": [_ref("op_name"), {"const": operation_name("TRANSPOSE_CONV")}]}),
        "axes": {**_map(WHOLE), "propertyNames": _enum(weighted)},
    }
    return _object(_fields_of(qdq.QdqOptions, keys))


def _form(**others: Schema) -> Schema:
    keys = {
        "type": _enum((*quantized_types.TYPES, *quant_spec.BIAS_TYPES)),
        "scale": _one_or_list({**NUMBER, "exclusiveMinimum": 0}),
        "zero_point": _one_or_list(WHOLE),
        "min": _one_or_list(NUMBER),
        "max": _one_or_list(NUMBER),
        "symmetric": FLAG,
        "reduced_range": FLAG,
        "min_real_range": {**NUMBER, "minimum": 0},
        "axis": WHOLE,
        "block_size": {"enum": [0, *config.BLOCK_SIZES]},
    }
    return {**_object(_exactly(quant_spec.SPEC_KEYS, keys) | others), "dependentRequired": {"zero_point": ["scale"]}}


def _operand() -> Schema:
    same_as = {**_object({"input": COUNT, "output": COUNT}), "minProperties": 1, "maxProperties": 1}
    bias_of = {**_list(COUNT), "minItems": 2, "maxItems": 2}
    return {"anyOf": [_form(), _object({"same_as": same_as}, "same_as"), _object({"bias_of": bias_of}, "bias_of")]}


def _target() -> Schema:
    limits = {
        "types": _one_or_list(_enum(target.KERNELS)),
        "weights": _one_or_list(_enum(target.WEIGHT_TYPES)),
        "granularities": _one_or_list(_enum(target.GRANULARITIES)),
        "max_version": WHOLE,
        "max_rank": WHOLE,
        "max_options": _map(NUMBER),
        "resize_factors": _list(WHOLE),
    }
    ops = _map({"anyOf": [FLAG, _list(_enum(target.KERNELS)), _object(_fields_of(target.Limits, limits))]})
    keys = {
        **dict.fromkeys(("$schema", "name", "description"), TEXT),
        "version": {"const": target.FORMAT_VERSION},
        "extends": _enum(target.builtin_targets()),
        "rewrites": _enum(target.REWRITE_MODES),
        "ops": {**ops, "propertyNames": _ref("op_name")},
        "custom_ops": ops,
        **dict.fromkeys(target.FLAGS, FLAG),
        **limits,
    }
    return _object(_exactly(target.KEYS, keys), "version", "name")


def _fields_of(parsed: type, described: Mapping[str, Schema]) -> dict[str, Schema]:
    return _exactly((field.name for field in dataclasses.fields(parsed)), described)


def _exactly(keys: Iterable[str], described: Mapping[str, Schema]) -> dict[str, Schema]:
    if odd := set(keys) ^ described.keys():
        raise ValueError(f"the parser and generators/recipe_schema.py differ in the keys {sorted(odd)}")
    return dict(described)


def _object(properties: Mapping[str, Any], *required: str) -> Schema:
    closed = {"type": "object", "properties": properties, "additionalProperties": False}
    return closed | ({"required": list(required)} if required else {})


def _map(values: Schema) -> Schema:
    return {"type": "object", "additionalProperties": values}


def _list(items: Schema) -> Schema:
    return {"type": "array", "items": items}


def _one_or_list(item: Schema) -> Schema:
    return {"anyOf": [item, _list(item)]}


def _enum(choices: Iterable[str]) -> Schema:
    return {"enum": list(dict.fromkeys(map(str, choices)))}


def _ref(name: str) -> Schema:
    return {"$ref": f"#/$defs/{name}"}
