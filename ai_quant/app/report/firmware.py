"""Write a model as C or C++ source for TFLite Micro: its bytes, its arena's size, its ops and its ports."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from ai_quant.app.report.deployment import RULES, Deployment, deployment_of
from ai_quant.base.files import PathLike, check_destination, replacing
from ai_quant.base.text import shortened
from ai_quant.errors import OutputError
from ai_quant.litert.model.file_names import firmware_files
from ai_quant.litert.model.graph import Graph, Tensor
from ai_quant.litert.model.reader import read_model
from ai_quant.litert.targets.files import builtin_device
from ai_quant.litert.targets.micro.op_memory import ALIGNMENT
from ai_quant.litert.targets.micro_runner import TITLE as MICRO

_MOST_BYTES = 64 << 20  # of a model; compilers take gigabytes for a larger array
_BYTES_PER_LINE = 16
_LONGEST_NAME = 80
_NOTICE = "// A model for TFLite Micro, written by ai-quant. Edits are lost when it is written again.\n"
_ALIGNAS = "#ifndef __cplusplus\n#include <stdalign.h>\n#endif\n"
_C_TYPES = {"float32": "float", "bool": "bool"} | {
    f"{sign}int{bits}": f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
# The methods of MicroMutableOpResolver that are not the op's name in camel case.
_METHODS = {
    "BATCH_MATMUL": "BatchMatMul",
    "CUMSUM": "CumSum",
    "PADV2": "PadV2",
    "UNIDIRECTIONAL_SEQUENCE_LSTM": "UnidirectionalSequenceLSTM",
    "TFLite_Detection_PostProcess": "DetectionPostprocess",
}


def write_firmware(
    model: bytes, deployment: Deployment | None, path: Path, overwrite: bool, inputs: Iterable[PathLike | None]
) -> None:
    """Write a header, and if `path` is none, a source file with the array beside it."""
    header, *sources = (check_destination(own, overwrite, inputs) for own in reversed(firmware_files(path)))
    if len(model) > _MOST_BYTES:
        raise OutputError(f"{path}: a model over {_MOST_BYTES >> 20} MiB is too large for C source; write a .tflite")
    graph = read_model(model)
    name = re.sub(r"[^a-z0-9]+", "_", path.stem.lower()).strip("_")
    name = name if name[:1].isalpha() else f"model_{name}".rstrip("_")
    array = f"const unsigned char {name}_data[{len(model)}]"
    values = f" = {{\n{_bytes(model)}}};\n"
    if sources:
        in_header = f'#ifdef __cplusplus\nextern "C" {array};\n#else\nextern {array};\n#endif\n'
    else:
        in_header = f"alignas({ALIGNMENT})\n#ifdef __GNUC__\n__attribute__((unused))\n#endif\nstatic {array}{values}"
    texts = {header: _header(graph, name, _arena_bytes(graph, deployment, path), len(model), in_header)}
    for source in sources:  # it repeats the declaration, as not every file name can be written in an #include
        texts[source] = f"{_NOTICE}{_ALIGNAS}\n{in_header}\nalignas({ALIGNMENT}) {array}{values}"
    with ExitStack() as stack:
        for target, text in texts.items():
            stack.enter_context(replacing(target, overwrite)).write_text(text, encoding="ascii")


def _arena_bytes(graph: Graph, deployment: Deployment | None, path: Path) -> int:
    """Return the arena of the result's target, or of the reference kernels if it has none."""
    # A compiler's figure is for the file that it writes.
    if not (deployment and deployment.arena_bytes) or {fit.checked_by for fit in deployment.devices} - {RULES, MICRO}:
        deployment = deployment_of(graph, ["tflite-micro"])
        if not deployment.devices[0].runs:
            raise OutputError(f"{path}: TFLite Micro {deployment.devices[0].summary}; quantize for tflite-micro")
    if not deployment.arena_bytes:
        raise OutputError(f"{path}: only TFLite Micro can size the arena of its custom ops; pip install tflite-micro")
    return deployment.arena_bytes


def _header(graph: Graph, name: str, arena_bytes: int, model_bytes: int, array: str) -> str:
    macro = name.upper()
    main = graph.subgraphs[0]
    titles = sorted({op.title for op in graph.ops()})
    signature = graph.entry_points[0]
    lines = [
        f"{_NOTICE}#ifndef {macro}_FIRMWARE_H_\n#define {macro}_FIRMWARE_H_\n",
        f"#include <math.h>\n#include <stdbool.h>\n#include <stdint.h>\n{_ALIGNAS}",
        f"#define {macro}_DATA_BYTES {model_bytes}",
        f"#define {macro}_ARENA_BYTES {arena_bytes}  // align the arena to {ALIGNMENT} bytes",
        f"#define {macro}_OP_COUNT {len(titles)}",
    ]
    for side, tensors, named in (("input", main.inputs, signature.inputs), ("output", main.outputs, signature.outputs)):
        names = {tensor: title for title, tensor in named.items()}
        for number, tensor in enumerate(graph.tensors[i] for i in tensors):
            lines += ["", f"// {side}({number}): {_quoted(names.get(tensor.id, tensor.name))}, {list(tensor.shape)}"]
            lines += _port(f"{name}_{side}{number}", tensor, side == "input")
    known = builtin_device("tflite-micro").ops
    calls = [f"resolver.Add{_method(title)}() == 0" for title in titles if title in known]
    lines += [
        "",
        "#ifdef __cplusplus",
        f"// Pass a tflite::MicroMutableOpResolver<{macro}_OP_COUNT>. Returns whether it took every op.",
        *(f"// Add the op {_quoted(title)} yourself." for title in titles if title not in known),
        f"template <typename Resolver>\nbool {name}_add_ops(Resolver& resolver) {{",
        "  return " + " &&\n         ".join(calls or ["(static_cast<void>(resolver), true)"]) + ";",
        "}\n#endif\n",
        array,
        "#endif\n",
    ]
    return "\n".join(lines)


def _port(name: str, tensor: Tensor, is_input: bool) -> Iterator[str]:
    """Yield a port's size and type, and the function between its values and real ones."""
    macro = name.upper()
    yield f"#define {macro}_SIZE {tensor.size}"
    if tensor.dtype not in _C_TYPES:
        return
    yield f"typedef {_C_TYPES[tensor.dtype]} {name}_t;"
    qparams = tensor.qparams
    if qparams and tensor.is_quantized and qparams.scale_count == 1:
        limits = np.iinfo(tensor.dtype)
        yield f"#define {macro}_SCALE {qparams.scale[0]:.8e}f"
        yield f"#define {macro}_ZERO_POINT ({qparams.zero_point[0]})"
        from_real = (
            f"const float value = rintf(real / {macro}_SCALE) + {macro}_ZERO_POINT;\n"
            f"  return ({name}_t)fminf(fmaxf(value, {limits.min}.0f), {limits.max}.0f);"
        )
        to_real = f"return {macro}_SCALE * (float)(value - {macro}_ZERO_POINT);"
    elif tensor.is_float:  # so that firmware need not change with the type
        from_real, to_real = "return real;", "return value;"
    else:
        return
    if is_input:
        yield f"static inline {name}_t {name}_from_real(float real) {{\n  {from_real}\n}}"
    else:
        yield f"static inline float {name}_to_real({name}_t value) {{\n  {to_real}\n}}"


def _method(title: str) -> str:
    if title.startswith("Signal"):
        return title.removeprefix("Signal")
    return _METHODS.get(title) or title.title().replace("_", "")


def _quoted(name: str) -> str:
    """Return text from a model in a form that cannot end a line comment, nor continue it."""
    return json.dumps(shortened(name, _LONGEST_NAME)).replace("?", "\\u003f")


def _bytes(content: bytes) -> str:
    rows = (content[start : start + _BYTES_PER_LINE] for start in range(0, len(content), _BYTES_PER_LINE))
    return "".join(f"  0x{row.hex(',').replace(',', ', 0x')},\n" for row in rows)
