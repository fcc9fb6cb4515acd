"""The command line, as a user meets it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ai_quant
from tests.support import litert, rules
from tests.support.nets import Net, two_layers
from tests.support.outside import PROJECT

pytestmark = pytest.mark.usefixtures("folder")
COMMAND = [sys.executable, "-m", "ai_quant"]
ENVIRONMENT = os.environ | {"PYTHONPATH": str(PROJECT)}


def test_demo(cli):
    answer, _ = cli("demo --json -o kept")
    assert answer["float_accuracy"] > 0.96 and answer["accuracy"] > answer["float_accuracy"] - 0.01
    assert answer["size_ratio"] < 0.35 and answer["check"] == "verified"
    compared, _ = cli("compare kept/digits.tflite kept/digits_static_wi8_ai8.tflite -d kept/evaluation.npz --json")
    assert compared["outputs"]["probabilities"]["top1_agreement"] > 0.99


def test_quantize_says_what_it_did_and_how_to_feed_the_result(cli):
    out, err = cli("quantize model.tflite -r static_wi8_ai8 -d data.npz")
    assert "quantized 2 of 2 ops" in out and "about its mean on 16 samples" in out and "is int8: feed" in out
    assert "with and without XNNPACK" in ai_quant.quantize("model.tflite", "fp16").details()
    assert err == ""
    (first, _) = litert.ops(Path("model_static_wi8_ai8.tflite"))
    formula = (
        next(line for line in out.splitlines() if line.startswith("input")).partition("feed clip")[2].split(";")[0]
    )
    (scale,), (zero_point,) = first.inputs[0].qparams
    assert eval(formula, {"real": 0.5}) == round(0.5 / scale) + zero_point


def test_quantize_says_why_ops_stay_float(cli):
    Path("r.json").write_text(json.dumps([rules.dynamic(), rules.skip("fc2"), rules.skip("nowhere")]))
    answer, err = cli("quantize model.tflite -r r.json -o out/q.tflite --json")
    assert (answer["ops"], answer["not_quantized"]) == ({"dynamic": 1, "float": 1}, {"rule 2 is no_quantize": 1})
    assert answer["quantized_bytes"] == Path("out/q.tflite").stat().st_size
    assert "matches no op" in answer["warnings"][0] and err.startswith("warning: r.json, rule 3")


def test_the_default_recipe_is_auto_with_float_ends(cli):
    assert cli("quantize model.tflite -d data.npz -o a.tflite --json")[0]["ops"] == {"static": 2}
    assert cli("quantize model.tflite -o b.tflite --json")[0]["ops"] == {"dynamic": 2}
    assert litert.port_types(Path("a.tflite")) == ["float32", "float32"]


def test_calibrating_in_parts_gives_the_same_model(cli):
    x = np.load("data.npz")["x"]
    np.save("a.npy", x[:4]), np.save("b.npy", x[4:9]), np.save("c.npy", x[9:])
    cli("calibrate model.tflite -d a.npy -o a.json")
    assert cli("calibrate model.tflite -d b.npy -d c.npy --stats a.json -o all.json --json")[0]["samples"] == 16
    cli("quantize model.tflite -r static_wi8_ai8 --stats all.json -o one.tflite")
    cli("quantize model.tflite -r static_wi8_ai8 -d data.npz -o two.tflite")
    assert Path("one.tflite").read_bytes() == Path("two.tflite").read_bytes()


def test_inspect(cli):
    answer, _ = cli("inspect model.tflite --json")
    assert answer["ops"] == {"FULLY_CONNECTED": 2}
    assert sum(answer["bytes_by_kind"].values()) == Path("model.tflite").stat().st_size
    assert answer["largest_constants"][0] == {
        "name": "fc1/weights",
        "dtype": "float32",
        "shape": [64, 64],
        "bytes": 16384,
    }
    assert "signature serving_default" in cli("inspect model.tflite")[0]


def test_explain_names_the_winning_rule_and_needs_no_data(cli):
    Path("r.json").write_text(
        json.dumps([rules.static(), rules.weight_only(4, regex="fc2", operation="FULLY_CONNECTED")])
    )
    answer, _ = cli("explain model.tflite -r r.json --json")
    assert [(row["op"], row["rule"], row["mode"]) for row in answer["ops"]] == [
        ("INPUT", "rule 1", "static"),
        ("FULLY_CONNECTED", "rule 1", "static"),
        ("FULLY_CONNECTED", "rule 2", "weight-only"),
        ("OUTPUT", "rule 1", "static"),
    ]
    assert "int4 weights per channel" in cli("explain model.tflite -r r.json -d data.npz")[0]


def test_compare_agrees_with_the_interpreter_and_can_be_a_gate(cli):
    cli("quantize model.tflite -r static_wi8_ai8 -d data.npz -o q.tflite")
    answer, _ = cli("compare model.tflite q.tflite -d data.npz --min-snr 20 --json")
    measured = litert.worst_snr(Path("model.tflite"), Path("q.tflite"), dict(np.load("data.npz")), modes=(True,))
    assert answer["snr_db"] == pytest.approx(measured, abs=0.01)
    assert answer["quantized_latency_ms"] > 0 and answer["size_ratio"] < 0.4
    assert "under the goal" in cli("compare model.tflite q.tflite -d data.npz --min-snr 90", status=1)[1]
    assert "synthetic" in cli("compare model.tflite q.tflite")[1]


def test_printed_recipes_can_be_saved_and_used(cli):
    assert "static_wi8_ai16" in cli("recipes")[0]
    for name in ("fp16", "auto"):
        Path("r.json").write_text(cli(f"recipes {name}")[0])
        cli("quantize model.tflite -r r.json -o a.tflite --force")
        cli(f"quantize model.tflite -r {name} -o b.tflite --force")
        assert Path("a.tflite").read_bytes() == Path("b.tflite").read_bytes()


def test_the_command_line_of_the_peer(cli):
    Path("mine.json").write_text(json.dumps([rules.dynamic()]))
    cli("--model_file model.tflite --recipe mine.json")
    assert "--overwrite_outputs" in cli("--model_file=model.tflite --recipe=mine.json", status=2)[1]
    cli("--recipe mine.json --model_file model.tflite --overwrite_outputs")
    cli("--model_file model.tflite --recipe dynamic_wi8_afp32 --output_dir out")
    assert Path("model_mine.tflite").read_bytes() == Path("out/model_dynamic_wi8_afp32.tflite").read_bytes()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("quantize missing.tflite", "missing.tflite: cannot be read"),
        ("quantize .", "not a regular file"),
        ("quantize data.npz", "data.npz: not a TFLite model"),
        ("quantize empty.tflite", "it is empty"),
        ("quantize cut.tflite", "cut.tflite: the model is truncated"),
        ("quantize weightless.tflite -r dynamic_wi8_afp32", "nothing to quantize"),
        ("quantize nan.tflite", "NaN"),
        ("quantize model.tflite -r typo.json", 'did you mean "CHANNELWISE"'),
        ("quantize model.tflite -r regex.json", "not a valid regex"),
        ("quantize model.tflite -r model.tflite", "model.tflite"),
        ("quantize model.tflite -r static_wi8_ai8", "needs calibration"),
        ("quantize model.tflite -d narrow.npz", "narrow.npz"),
        ("quantize model.tflite -r fp16 -d narrow.npz", "narrow.npz"),
        ("quantize model.tflite -d nan.npz", "NaN"),
        ("quantize model.tflite --stats typo.json", "not calibration statistics"),
        ("quantize model.tflite --io int9", 'did you mean "int8"'),
        ("quantize model.tflite -o cut.tflite", "already exists"),
        ("quantize model.tflite -o ./model.tflite --force", "is an input"),
        ("quantize model.tflite -o link.tflite --force", "is an input"),
        ("quantize model.tflite -d data.npz -o data.npz --force", "is an input"),
        ("quantize model.tflite -o . --force", "not a regular file"),
        ("quantize model.tflite -o data.npz/q.tflite", "cannot be written"),
        ("quantize model.tflite --recipi fp16", "unrecognized"),
        ("calibrate model.tflite -d data.npz -o model.tflite --force", "is an input"),
        ("compare model.tflite weightless.tflite -d data.npz", "weightless.tflite"),
        ("inspect cut.tflite", "truncated"),
        ("recipes fp61", 'did you mean "fp16"'),
        ("", "COMMAND"),
    ],
)
@pytest.mark.parametrize("as_json", [False, True])
def test_bad_input_gets_one_line_and_changes_no_file(cli, folder, line, cause, as_json):
    model, data = two_layers()
    Path("empty.tflite").touch()
    Path("cut.tflite").write_bytes(model[:5000])
    Path("link.tflite").symlink_to("model.tflite")
    net = Net()
    Path("weightless.tflite").write_bytes(net.model(net.binary("ADD", net.feed("a", (2,)), net.feed("b", (2,)))))
    net = Net()
    Path("nan.tflite").write_bytes(net.model(net.dense(net.feed("x", (1, 2)), weights=np.float32([[1, np.nan]]))))
    Path("typo.json").write_text(json.dumps([rules.dynamic(8, "CHANELWISE")]))
    Path("regex.json").write_text(json.dumps([rules.dynamic(regex="(")]))
    np.savez("narrow.npz", x=data["x"][..., :5])
    np.savez("nan.npz", x=data["x"] * np.nan)
    before = {path: path.read_bytes() for path in folder.iterdir()}
    out, err = cli(line + " --json" * as_json, status=2)
    assert err.startswith("error: ") and err.count("\n") == 1 and cause in err
    assert out == ({"error": err[7:-1], "warnings": []} if as_json else "")
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_names_from_a_model_cannot_steer_the_terminal(cli):
    net = Net()
    Path("odd.tflite").write_bytes(net.model(net.dense(net.feed("\x1b[2J\udcff\n", (1, 4)), name="\x07é")))
    for line in ("inspect odd.tflite", "explain odd.tflite", "inspect odd.tflite --json"):
        assert all(row.isprintable() for row in str(cli(line)[0]).split("\n"))


@pytest.mark.skipif(os.name == "nt", reason="no file has such a name there")
@pytest.mark.parametrize(
    "line",
    [
        "batch {}.tflite {}.keras -r static_wi8_ai8 -d {}.npz -o {}",
        "quantize {}.tflite -d {}.npz --report {}.html",
        "quantize {}.tflite -r static_wi8_ai8 -d {}.npz --target ethos-u",
        "calibrate {}.tflite -d {}.npz -o {}.json",
        "explain {}.tflite -r static_wi8_ai8",
        "compare {}.tflite {}.tflite -d {}.npz --node-data {}.json",
        "tune {}.tflite -d {}.npz --min-snr 20 --save-recipe {}.json",
        "inspect {}.tflite --{}",
    ],
)
def test_no_name_reaches_the_terminal_raw_even_in_the_log(line):
    name = "a\x1b]0;b\x07\x9b\r\nforged"
    net = Net()
    hidden = net.op("SIN", net.dense(net.feed(name, (1, 64)), 64, name=name + "1"), name=name + "2")
    Path(name + ".tflite").write_bytes(net.model(**{name + "3": hidden}, signature=name))
    Path(name + ".keras").write_text("no model")
    np.savez(name + ".npz", net.data[name])
    words = [word.replace("{}", name) for word in line.split()]
    done = subprocess.run([*COMMAND, *words, "-vv"], capture_output=True, env=ENVIRONMENT)
    printed = (done.stdout + done.stderr).decode()
    assert "forged" in printed and "Traceback" not in printed
    assert all(row.isprintable() and not row.startswith("forged") for row in printed.split("\n"))


def test_a_real_process_prints_nothing_but_its_answer():
    done = subprocess.run([*COMMAND, "demo", "--json"], capture_output=True, env=ENVIRONMENT, check=True)
    assert json.loads(done.stdout)["warnings"] == [] and done.stderr == b""
