"""Firmware source compiles without warnings, and holds the model, its ops and its conversions."""

import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import ai_quant
from ai_quant.errors import OutputError
from ai_quant.litert.model.reader import read_model
from ai_quant.litert.model.writer import model_bytes
from tests.support import litert

pytestmark = pytest.mark.usefixtures("folder")

QUANTIZE = "quantize model.tflite -r static_wi8_ai8 -d data.npz"
STRICT = "-Wall -Wextra -Wpedantic -Wconversion -Wshadow -Wdouble-promotion -Wtrigraphs -Werror".split()  # noqa: SIM905
PROGRAM = """
#include <stdio.h>
#include "net.h"
#ifdef __cplusplus
struct Resolver {
  int count = 0;
  int AddFullyConnected() { return ++count > NET_OP_COUNT; }
};
#endif
int main(void) {
#ifdef __cplusplus
  Resolver resolver;
  if (!net_add_ops(resolver) || resolver.count != NET_OP_COUNT) return 1;
#endif
  if ((uintptr_t)net_data % 16) return 2;
  printf("%d %d %d %d %.9g ", NET_ARENA_BYTES, net_input0_from_real(0.3f), net_input0_from_real(-1e9f),
         net_input0_from_real(1e9f), (double)net_output0_to_real(100));
  for (int i = 0; i < NET_DATA_BYTES; ++i) printf("%02x", net_data[i]);
  return 0;
}
"""


def run_program(language, *sources):
    compiler, standard = {"c": ("cc", "c11"), "cc": ("c++", "c++17")}[language]
    if not shutil.which(compiler):
        pytest.skip(f"no compiler named {compiler}")
    Path(f"main.{language}").write_text(PROGRAM)
    command = [compiler, f"-std={standard}", *STRICT, f"main.{language}", *sources, "-lm", "-o", "program"]
    built = subprocess.run(command, capture_output=True, text=True)
    assert (built.returncode, built.stderr) == (0, "")
    return subprocess.run([Path("program").absolute()], capture_output=True, text=True, check=True).stdout.split()


@pytest.mark.parametrize(("name", "language"), [("net.h", "c"), ("net.h", "cc"), ("net.cc", "cc"), ("net.c", "c")])
def test_the_source_holds_the_model_its_arena_and_its_conversions(cli, name, language):
    report = cli(f"{QUANTIZE} -o {name} --json")[0]
    cli(f"{QUANTIZE} --target tflite-micro -o plain.tflite")
    arena, *codes, real, content = run_program(language, *([] if name == "net.h" else [name]))
    assert bytes.fromhex(content) == Path("plain.tflite").read_bytes() and int(arena) == report["arena_bytes"]
    source, result = report["ports"]
    assert list(map(int, codes)) == [round(0.3 / source["scale"]) + source["zero_point"], -128, 127]
    assert float(real) == pytest.approx(result["scale"] * (100 - result["zero_point"]), 1e-6)


@pytest.mark.parametrize("name", ['*/ "\n#error injected', "ends in \\", "??/", "größe\x00\r#error"])
def test_names_from_the_model_stay_text(name):
    graph = read_model(Path("model.tflite").read_bytes())
    port = graph.tensors[graph.subgraphs[0].inputs[0]]
    graph = replace(graph, tensors={**graph.tensors, port.id: replace(port, name=name)}, signatures=())
    (samples,) = np.load("data.npz").values()
    result = ai_quant.quantize(model_bytes(graph), "static_wi8_ai8", samples, output="net.h")
    assert bytes.fromhex(run_program("cc")[-1]) == result.quantized_model


def test_any_file_name_gives_valid_identifiers(cli):
    cli([*QUANTIZE.split(), "-o", "3 axes-ü.h"])
    assert "model_3_axes_data[" in Path("3 axes-ü.h").read_text()


def test_the_header_beside_a_source_file_is_not_replaced_unasked(cli):
    Path("net.h").write_text("mine")
    assert "net.h: already exists" in cli(f"{QUANTIZE} -o net.cc", 2)[1]
    assert Path("net.h").read_text() == "mine" and not Path("net.cc").exists()


@pytest.mark.parametrize(("target", "fix"), [("ethos-u", "compile that with Vela"), ("gpu", "--target tflite-micro")])
def test_source_is_refused_for_another_target(cli, target, fix):
    assert fix in cli(f"{QUANTIZE} --target {target} -o net.h", 2)[1] and not Path("net.h").exists()


def test_a_result_is_exported_only_if_tflite_micro_runs_it():
    with pytest.raises(OutputError, match="quantize for tflite-micro"):
        ai_quant.quantize("model.tflite", "dynamic_wi8_afp32").export_model("net.h")
    result = ai_quant.tune("model.tflite", "data.npz", max_size="1MB", effort="quick", output="net.h")
    assert (
        "FULLY_CONNECTED" in litert.kinds(result)
        and f"_BYTES {result.report.arena_bytes} " in Path("net.h").read_text()
    )
