"""Make the JSON Schema of recipes. Its keys and choices come from the parser's own tables."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from ai_quant.algorithms.registry import ALGORITHMS, AlgorithmName
from ai_quant.litert.model.schema import OP_NAMES
from ai_quant.litert.ops.table import OPS
from ai_quant.litert.targets import files, limits, rules
from ai_quant.litert.targets.compilers import COMPILERS
from ai_quant.litert.targets.facts import FACTS
from ai_quant.litert.targets.micro.op_memory import KERNEL_LIBRARIES
from ai_quant.litert.targets.target import REWRITE_MODES
from ai_quant.litert.targets.workarounds import WORKAROUNDS
from ai_quant.numerics import quantized_types
from ai_quant.recipes import config, qdq, quant_spec, settings
from ai_quant.recipes.overrides import SCALES_FORMAT, SCALES_VERSION
from ai_quant.recipes.parsing import MAX_RULES, OPERATIONS, RULE_KEYS
from ai_quant.recipes.support import operation_name

Schema = dict[str, Any]
TEXT = {"type": "string"}
FLAG = {"type": "boolean"}
NUMBER = {"type": "number"}
WHOLE = {"type": "integer"}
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
                _quant_spec(convert=_one_or_list({**_quant_spec(consumers=_one_or_list(TEXT)), "required": ["type"]}))
            ),
            "operands": {**_map(_operand()), "propertyNames": {"pattern": "^[0-9]{1,5}$"}},
            "override_sources": _override_sources(),
            "custom_ops": _custom_ops(),
            "io": _io(),
            "qdq": _qdq(),
            "recovery": {"anyOf": [_enum((settings.BEST, "none")), _one_or_list(_enum(settings.RECOVERY_STEPS))]},
            "target": _target(),
            "op_name": _enum(OP_NAMES.values()),
        },
    }


def _object_form() -> Schema:
    rules = {"anyOf": [_ref("recipe"), TEXT], "description": "Rules, or the name or the path of another recipe."}
    keys: dict[str, Any] = {
        "$schema": TEXT,
        "version": {"const": settings.FORMAT_VERSION},
        "description": TEXT,
        "rules": rules,
    }
    for name, declaration in settings.DECLARATIONS.items():
        sentence = f"{declaration.help[0].upper()}{declaration.help[1:]}."
        keys[name] = {**declaration.kind.schema, "description": sentence}
    return _object(keys, "version", "rules")


def _io() -> Schema:
    one = f"({'|'.join(settings.IO_TYPES)})"
    return {"anyOf": [{**TEXT, "pattern": f"^{one}(,{one})?$"}, {**_list(_enum(settings.IO_TYPES)), "maxItems": 2}]}


def _override_sources() -> Schema:
    """Return the schema of the setting `overrides`: paths, exported scales, or overrides by tensor name."""
    keys = {"format": {"const": SCALES_FORMAT}, "version": {"const": SCALES_VERSION}, "tensors": _ref("overrides")}
    scales = _object(keys, "format", "version", "tensors")
    return _one_or_list({"anyOf": [TEXT, scales, _ref("overrides")]})


def _custom_ops() -> Schema:
    sides = _object({"inputs": _ref("operands"), "outputs": _ref("operands")})
    return _map({**sides, "minProperties": 1})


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
    # litert-quantizer's recipes have these beside a tensor config's own keys.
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


def _quant_spec(**others: Schema) -> Schema:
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
    return {
        "anyOf": [_quant_spec(), _object({"same_as": same_as}, "same_as"), _object({"bias_of": bias_of}, "bias_of")]
    }


def _target() -> Schema:
    bounds = {
        **{key: _one_or_list(_enum(choices)) for key, choices in limits.CHOICES.items()},
        **dict.fromkeys(("max_version", "max_rank", "max_inputs"), WHOLE),
        **dict.fromkeys(("resize_factors", "constant_inputs"), _list(WHOLE)),
        "max_options": _map(NUMBER),
    }
    ops = _map({"anyOf": [FLAG, _list(_enum(limits.KERNELS)), _object(_fields_of(limits.Limits, bounds))]})
    keys = {
        **dict.fromkeys(("$schema", "name", "description"), TEXT),
        "version": {"const": files.FORMAT_VERSION},
        "extends": _enum(files.builtin_targets()),
        "rewrites": _enum(REWRITE_MODES),
        "ops": {**ops, "propertyNames": _ref("op_name")},
        "custom_ops": ops,
        "rules": _list(_target_rule()),
        "workarounds": _one_or_list(_enum(WORKAROUNDS)),
        "compiler": _enum(COMPILERS),
        "arena": _enum(KERNEL_LIBRARIES),
        **dict.fromkeys(files.FLAGS, FLAG),
        **bounds,
    }
    return _object(_exactly(files.KEYS, keys), "version", "name")


def _target_rule() -> Schema:
    values = _one_or_list({"type": ["string", "number", "boolean"]})
    comparisons = _object(_exactly(rules.COMPARISONS, {"over": NUMBER, "under": NUMBER, "not": values}))
    names = {"anyOf": [_enum(FACTS), {"pattern": "^options[.]"}]}
    keys = {
        "ops": _one_or_list(_ref("op_name")),
        "when": {**_map({"anyOf": [values, comparisons]}), "propertyNames": names},
        "effect": _enum(rules.EFFECTS),
        "why": TEXT,
        "even_on_cpu": FLAG,
        "shared": FLAG,
    }
    return _object(_exactly(rules.RULE_KEYS, keys), "ops", "when", "why")


def _fields_of(parsed: type, described: Mapping[str, Schema]) -> dict[str, Schema]:
    return _exactly((field.name for field in dataclasses.fields(parsed)), described)


def _exactly(keys: Iterable[str], described: Mapping[str, Schema]) -> dict[str, Schema]:
    """Return `described`, after checking that it has the same keys as the parser."""
    odd = set(keys) ^ described.keys()
    if odd:
        raise ValueError(f"the parser and generators/recipe_schema.py differ in the keys {sorted(odd)}")
    return dict(described)


def _object(properties: Mapping[str, Any], *required: str) -> Schema:
    closed = {"type": "object", "properties": properties, "additionalProperties": False}
    if required:
        return {**closed, "required": list(required)}
    return closed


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
