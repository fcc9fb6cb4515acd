"""`ai-quant batch`, on this machine and on a Dask cluster on loopback."""

import csv
import json
import os
import runpy
import shutil
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest

import ai_quant
from ai_quant import example
from ai_quant.algorithms.registry import PLUGINS
from ai_quant.app.batch.job_file import Options, given_options
from ai_quant.app.batch.jobs import list_jobs
from ai_quant.app.batch.manifest import open_manifest
from ai_quant.app.batch.pools import local_pool
from ai_quant.app.batch.run import run_batch
from ai_quant.app.batch.schedule import Schedule
from ai_quant.app.batch.steps import TaskGraph, sections_of
from ai_quant.data.sources.table import CsvFile
from ai_quant.errors import AiQuantError, OutputError
from ai_quant.recipes.library import builtin_names
from benchmarks.clusters import cluster, kill_after, outputs_of
from benchmarks.mishaps import survivors
from tests.support import containers, outside, processes, rules
from tests.support.nets import endless_loop, two_layers

RECIPES = ["static_wi8_ai8", "dynamic_wi8_afp32"]
# Makes a worker misbehave when it opens a model of a certain name.
FAULTS = """
import os, sys, time
def hook(event, arguments):
    name = os.path.basename(str(arguments[0])) if event == "open" else ""
    if name == "crash.tflite":
        os.abort()
    if name == "hang.tflite":
        time.sleep(600)
    if name.startswith("hog") and name.endswith(".tflite") and name not in held:
        held.clear()
        held[name] = b"x" * (300 << 20)
        start = time.time()
        time.sleep(1.5)
        with open("spans", "a") as file:
            print(start, time.time(), file=file)
held = {}
sys.addaudithook(hook)
"""


@pytest.fixture
def models(folder):
    """Makes models in the folder "models", which all take data.npz."""

    def make(*names):
        for seed, name in enumerate(names):
            (path := Path("models", f"{name}.tflite")).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(two_layers(seed)[0])

    return make


@pytest.fixture
def faults(folder, monkeypatch):
    (folder / "faults").mkdir()
    (folder / "faults" / "sitecustomize.py").write_text(FAULTS)
    monkeypatch.syspath_prepend(folder / "faults")


def statuses(result):
    return {job.output.stem: job.status for job in result.jobs}


def test_each_recipe_gives_the_bytes_of_a_single_run(models):
    models("a")
    recipes = [name for name in builtin_names() if not name.startswith(("default", "dynamic", "weight_only", "gemma"))]
    own = {algorithm: {**rules.dynamic(4), "algorithm_key": algorithm} for algorithm in ("GPTQ", "OSCAR")}
    for method in ("percentile", "mse", "entropy", "moving_average"):
        own[method] = rules.static()
        own[method]["op_config"]["activation_tensor_config"]["range_method"] = method
    for name, rule in own.items():
        recipes.append(f"{name}.json")
        Path(recipes[-1]).write_text(json.dumps(rule))
    result = run_batch("models", recipes, "data.npz", workers=2)
    assert result.calibrations == 2  # ranges, and distributions
    for job, recipe in zip(result.jobs, recipes, strict=True):
        single = ai_quant.quantize(job.model, recipe, "data.npz")
        assert (job.error, job.snr_db, list(job.warnings)) == (None, single.report.snr_db, single.warnings)
        assert job.verdict == single.report.to_json()["verdict"] != single.report.to_json()["check"]
        assert job.output.read_bytes() == single.quantized_model


def test_settings_reach_each_job(models):
    models("a")
    ai_quant.quantize("models/a.tflite", "static_wi8_ai8", two_layers(1)[1], export_scales="models/scales.json")
    wanted = [{"target": "tflite-micro"}, {"format": "qdq"}, {"overrides": "scales.json"}, {"masks": "everywhere"}]
    jobs = [{"model": "a.tflite", "name": str(number), **settings} for number, settings in enumerate(wanted)]
    Path("models/jobs.json").write_text(json.dumps({"version": 1, "jobs": jobs}))
    result = run_batch("models/jobs.json", "static_wi8_ai8", "data.npz", workers=1)
    wanted[2]["overrides"] = "models/scales.json"
    assert result.calibrations == 2
    for job, settings in zip(result.jobs, wanted, strict=True):
        single = ai_quant.quantize(job.model, "static_wi8_ai8", "data.npz", **settings)
        assert job.output.read_bytes() == single.quantized_model


def test_a_container_and_one_of_its_models(folder):
    def pack(seed):
        sections = [(containers.MODEL, kind, two_layers(seed)[0]) for kind in ("encoder", "decoder")]
        Path("both.litertlm").write_bytes(containers.container(*sections))

    def rerun():
        return run_batch({"version": 1, "jobs": jobs}, "static_wi8_ai8", workers=1)

    whole = {"data": {"encoder": {"serving_default": "data.npz"}}, "stats": {"decoder": "decoder.json"}}
    jobs = [{"model": "both.litertlm", **whole}, {"model": "both.litertlm#decoder", "data": "data.npz"}]
    for seed in (0, 1):
        pack(seed)
        ai_quant.calibrate(two_layers(seed)[0], two_layers(1)[1]).save("decoder.json", overwrite=True)
        result = rerun()
        assert [job.output.name for job in result.jobs] == [
            "both_static_wi8_ai8.litertlm",
            "both_decoder_static_wi8_ai8.tflite",
        ]
        for job, keywords in zip(result.jobs, jobs, strict=True):
            assert job.output.read_bytes() == ai_quant.quantize(recipe="static_wi8_ai8", **keywords).quantized_model
    assert rerun().counts()["unchanged"] == 2
    assert len(list(Path("quantized").glob(".ai_quant/cache/*.json"))) == 1


def test_what_cannot_reach_a_worker_is_refused(folder, monkeypatch):
    with pytest.raises(AiQuantError, match="save them"):
        run_batch("model.tflite", data=two_layers()[1])
    monkeypatch.setitem(PLUGINS, "own", {})
    with pytest.raises(AiQuantError, match="registered"):
        run_batch("model.tflite")


def test_only_what_has_changed_runs_again(models):
    def rerun(**options):
        result = run_batch("models", ["own.json", "static_wi8_ai16"], "data.npz", workers=1, **options)
        return [name for name, status in statuses(result).items() if status != "unchanged"], result.calibrations

    models("a", "b")
    Path("own.json").write_text('{"version": 1, "rules": "static_wi8_ai8"}')
    assert rerun() == (["a_own", "a_static_wi8_ai16", "b_own", "b_static_wi8_ai16"], 2)
    os.utime("models/a.tflite")
    Path("own.json").write_text('{"version": 1, "rules": "static_wi8_ai8"}  // a comment')
    assert rerun() == ([], 0)
    Path("quantized/a_own.tflite").unlink()
    assert rerun() == (["a_own"], 0)
    before = os.stat("models/b.tflite")
    Path("models/b.tflite").write_bytes(two_layers(5)[0])
    os.utime("models/b.tflite", ns=(before.st_atime_ns, before.st_mtime_ns))
    Path("own.json").write_text('{"version": 1, "rules": "dynamic_wi8_afp32"}')
    assert rerun() == (["a_own", "b_own", "b_static_wi8_ai16"], 1)
    np.savez("data.npz", **two_layers(3)[1])
    assert len(rerun()[0]) == 4
    assert rerun(io="float") == (["a_own", "a_static_wi8_ai16", "b_own", "b_static_wi8_ai16"], 0)


@pytest.mark.usefixtures("each_start_method")
def test_bad_jobs_fail_alone(models, faults, cli):
    models("=good", "crash")
    Path("models/<b>.tflite").write_text("no model")
    line = "batch models -r static_wi8_ai8 -d data.npz --workers 2 --json"
    values, err = cli(line, 1)
    errors = {Path(job["model"]).stem: job["error"] for job in values["jobs"]}
    assert errors["=good"] is None and "<b>.tflite" in errors["<b>"]
    assert "its worker process" in errors["crash"] and "2 of 3 jobs failed" in err
    assert list(outputs_of(Path("quantized"))) == ["=good_static_wi8_ai8.tflite", "results.csv", "results.json"]
    with open("quantized/results.csv", encoding="utf-8-sig", newline="") as file:
        row = list(csv.DictReader(file))[1]
    assert (row["output"], float(row["snr_db"])) == ("'=good_static_wi8_ai8.tflite", values["jobs"][1]["snr_db"])
    result = run_batch(["models/<b>.tflite"])
    assert "&lt;b&gt;" in result._repr_html_() and "<b>" not in result._repr_html_() and "1 failed" in str(result)


@pytest.mark.usefixtures("each_start_method")
def test_a_job_that_hangs_fails_at_its_timeout(models, faults):
    models("hang")
    assert "within 0.5 s" in run_batch("models", "fp16", timeout=0.5).jobs[0].error


@pytest.mark.usefixtures("each_start_method")
def test_ending_a_worker_ends_its_children(folder):
    Path("endless.tflite").write_bytes(endless_loop()[0])
    with open_manifest(Path("quantized")) as manifest, local_pool(1) as pool:
        (job,), _ = list_jobs("endless.tflite", given_options("fp16", None, {}), None)
        step = TaskGraph(manifest).step_of(job, sections_of([job])[0])
        others = set(psutil.Process().children(recursive=True))
        future = pool.submit(Schedule([step], pool, manifest, 1, None)._request(step))
        family = processes.wait_for(lambda: processes.started_since(others, at_least=2))
        pool.evict(future)
        assert future.result() == {"evicted": True}
        assert not survivors(family)


@pytest.mark.usefixtures("each_start_method")
@pytest.mark.parametrize(("memory", "overlap"), [(500 << 20, False), (4 << 30, True)])
def test_jobs_that_outgrow_the_budget_take_turns(models, faults, memory, overlap):
    models("hog1", "hog2")
    assert not run_batch("models", "fp16", workers=2, budget=memory).failed
    first, second = sorted(np.loadtxt("spans").tolist())[-2:]
    assert (second[0] < first[1]) == overlap


def test_a_job_file_as_people_save_it(models, folder, monkeypatch):
    models("one/net", "two/net")
    np.savetxt("one_net.csv", two_layers()[1]["x"][:, 0], delimiter=",")
    content = """{
        "version": 1, "output": "out", "recipes": ["fp16", "dynamic_wi8_afp32",],  // for every job
        "data": "data.npz",
        "jobs": [
            {"models": "models\\\\**\\\\*.tflite", "data": null},
            {"model": "models/one", "recipe": "auto", "name": "mcu", "io": "INT8", "_comment": "for the board",
             "data": {"path": "{model}.csv", "decimal": "."}},
        ],
    }"""
    Path("jobs.json").write_text(content, encoding="utf-16", newline="\r\n")
    monkeypatch.chdir("models")
    result = run_batch("../jobs.json")
    names = [f"{m}_net_{r}" for m in ("one", "two") for r in ("fp16", "dynamic_wi8_afp32")]
    assert statuses(result) == dict.fromkeys([*names, "one_net_mcu"], "done")
    single = ai_quant.quantize("one/net.tflite", "auto", folder / "data.npz", io="int8")
    assert (folder / "out/one_net_mcu.tflite").read_bytes() == single.quantized_model
    assert [job.snr_db is None for job in result.jobs] == [True] * 4 + [False]
    again = run_batch("one", data=CsvFile(folder / "one_net.csv", columns=range(1, 65)), io="int8")
    assert again.jobs[0].output.read_bytes() == single.quantized_model


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([], "bare list"),
        ({"jobs": ["models"]}, '"version" is missing'),
        ({"version": 2, "jobs": []}, "upgrade"),
        ({"version": 1, "jobs": []}, "no job"),
        ({"version": 1, "jobs": [{"recipe": "fp16"}]}, 'job 1: "model" is missing'),
        ({"version": 1, "jobs": [{"model": "models", "recipie": "fp16"}]}, 'job 1: .* did you mean "recipe"'),
        ({"version": 1, "model": "models", "recipe": "fp61"}, 'jobs.json: .* did you mean "fp16"'),
        ({"version": 1, "model": "models", "recipe": "fp16", "recipes": ["auto"]}, "keep one"),
        ({"version": 1, "model": "models", "masks": "of"}, 'masks: .* did you mean "off"'),
        ({"version": 1, "model": "models", "data": {"path": "x", "meen": 1}}, 'did you mean "mean"'),
        ({"version": 1, "model": 3}, "give a path"),
        ({"version": 1, "model": "models\tiny.tflite"}, "control character"),
        ({"version": 1, "model": "modles"}, "no model is there"),
        ({"version": 1, "model": "models", "jobs": [{"io": "int8"}, {}]}, 'different "name"s'),
    ],
    ids=range(14),
)
def test_a_bad_job_file_stops_before_any_work(models, content, message):
    models("a")
    Path("jobs.json").write_text(json.dumps(content))
    with pytest.raises(AiQuantError, match=message):
        run_batch("jobs.json")
    assert not Path("quantized").exists()


def test_a_recipe_in_a_job_file_names_files_beside_it(models):
    models("a")
    Path("models/own.json").write_text(json.dumps(rules.fp16()))
    recipes = [{"version": 1, "rules": "own.json"}, {"default": "own.json"}]
    Path("models/jobs.json").write_text(json.dumps({"version": 1, "model": "a.tflite", "recipes": recipes}))
    found = sections_of(list_jobs("models/jobs.json", Options(), None)[0])
    assert [sections["default"].rules[0].algorithm_key for sections in found] == ["float_casting"] * 2


def test_the_job_file_of_the_manual(models):
    models("wake")
    page = (outside.PROJECT / "docs/batch.md").read_text(encoding="utf-8")
    Path("jobs.json").write_text(page.split("```jsonc")[1].split("```")[0])
    jobs, folder = list_jobs("jobs.json", Options(), None)
    assert len(sections_of(jobs)) == 6 and folder == Path("out")
    assert (jobs[2].output, jobs[2].data) == ("wake_mcu.tflite", {"path": "samples/wake.npz"})


def test_files_that_no_batch_wrote_are_safe(models):
    models("a")
    Path("models/results.csv").write_text("mine")
    with pytest.raises(OutputError, match="already exists"):
        run_batch("models", "fp16", output="models")
    with pytest.raises(OutputError, match="is an input"):
        run_batch("models", "fp16", "models/results.csv", output="models", overwrite=True)
    assert sorted(os.listdir("models")) == ["a.tflite", "results.csv"]
    assert not run_batch("models", "fp16", output="models", overwrite=True).failed
    assert [job.output for job in list_jobs("models", Options(), "models")[0]] == ["a_auto.tflite"]
    with open_manifest(Path("models")), pytest.raises(OutputError, match="another batch"):
        run_batch("models", "fp16", output="models")


def test_a_file_that_appears_during_a_batch_is_safe(folder):
    with open_manifest(Path("quantized")) as manifest:
        Path("quantized/results.csv").write_text("mine")
        with pytest.raises(OutputError, match="already exists"):
            manifest.write_text(Path("quantized/results.csv"), "the batch's")
    assert os.listdir("quantized") == ["results.csv"] and Path("quantized/results.csv").read_text() == "mine"


@pytest.mark.parametrize("change", ["append", "cut", "replace", "damage the record"])
@pytest.mark.parametrize("is_due", [False, True])
def test_an_output_that_someone_changed_fails_its_job_and_stays(models, cli, change, is_due):
    models("a", "b")
    cli("batch models -r fp16 --workers 1")
    output = Path("quantized/a_fp16.tflite")
    written = output.read_bytes()
    edited = {"cut": written[:100], "replace": written[::-1]}.get(change, written + b"labels")
    output.write_bytes(edited)
    output.chmod(0o600)
    if change == "damage the record":
        Path("quantized/.ai_quant/records/a_fp16.tflite.record").write_text("{")
    if is_due:
        models("b", "a")
    values, _ = cli("batch models -r fp16 --workers 1 --json", 1)
    assert [job["status"] for job in values["jobs"]] == ["failed", "done" if is_due else "unchanged"]
    assert "was changed after a batch wrote it" in values["jobs"][0]["error"] and output.read_bytes() == edited
    cli("batch models -r fp16 --workers 1 --force")
    assert output.read_bytes() == ai_quant.quantize("models/a.tflite", "fp16").quantized_model
    assert sys.platform == "win32" or output.stat().st_mode & 0o777 == 0o600


def test_results_that_someone_changed_stop_the_batch_before_any_work(models):
    models("a")
    run_batch("models", "fp16")
    Path("quantized/results.csv").write_text("my notes")
    with pytest.raises(OutputError, match=r"results\.csv: it was changed"):
        run_batch("models", "dynamic_wi8_afp32")
    assert Path("quantized/results.csv").read_text() == "my notes" and not list(Path("quantized").glob("*dynamic*"))


def test_an_output_that_is_changed_while_its_job_runs_stays(models, monkeypatch):
    def edit_and_request(*arguments):
        Path("quantized/a_fp16.tflite").write_text("mine")
        return request(*arguments)

    models("a")
    run_batch("models", "fp16")
    models("b", "a")
    request = Schedule._request
    monkeypatch.setattr(Schedule, "_request", edit_and_request)
    assert statuses(run_batch("models", "fp16", workers=1)) == {"a_fp16": "failed", "b_fp16": "done"}
    assert Path("quantized/a_fp16.tflite").read_text() == "mine"


def test_a_kill_between_the_record_and_the_move_leaves_a_file_that_may_be_replaced(folder):
    output = Path("quantized/results.csv")
    with open_manifest(output.parent) as manifest:
        manifest.write_text(output, "first")
        for content in ("second", "third"):
            with (
                mock.patch("ai_quant.app.batch.manifest.move_into_place", side_effect=SystemExit),
                pytest.raises(SystemExit),
            ):
                manifest.write_text(output, content)
    with open_manifest(output.parent) as manifest:
        assert output.read_text() == "first" and manifest.recall(output, "") is None
        manifest.write_text(output, "last")
    assert output.read_text() == "last"


@pytest.mark.parametrize("changed", ["pipeline/build.py", "litert/targets/gpu.json"])
def test_what_other_code_wrote_is_done_again_though_the_version_is_the_same(models, changed):
    def statuses_under_the_copy():
        done = subprocess.run(command, env=os.environ | {"PYTHONPATH": "copy"}, capture_output=True, check=True)
        values = json.loads(done.stdout)
        return {job["status"] for job in values["jobs"]}, values["calibrations"]

    models("a")
    command = batch_command("--workers", "1", "--json")
    for name in ("ai_quant", "recipes"):
        shutil.copytree(outside.PROJECT / name, Path("copy", name))
    run_batch("models", RECIPES, "data.npz", workers=1)
    assert statuses_under_the_copy() == ({"unchanged"}, 0)
    with open(Path("copy/ai_quant", changed), "a") as file:
        file.write("\n")
    assert statuses_under_the_copy() == ({"done"}, 1)


@pytest.mark.parametrize("option", ["--workers 0", "--budget lots", "--timeout nan", "--workers 2 --scheduler x"])
def test_bad_limits(models, cli, option):
    models("a")
    assert option.split()[0][2:] in cli(f"batch models {option}", 2)[1]


def batch_command(*words):
    recipes = [word for recipe in RECIPES for word in ("-r", recipe)]
    return [sys.executable, "-m", "ai_quant", "batch", "models", "-d", "data.npz", *recipes, *words]


@pytest.mark.usefixtures("each_start_method")
def test_a_batch_that_is_killed_twice_gives_the_bytes_of_a_clean_run(models, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(outside.PROJECT))
    models(*"abcdefgh")
    run_batch("models", RECIPES, "data.npz", output="clean")
    for count in (2, 6):
        kill_after(batch_command("--workers", "2"), Path("quantized"), count)
    counts = run_batch("models", RECIPES, "data.npz").counts()
    assert counts["unchanged"] >= 6 and counts["done"] > 0
    assert outputs_of(Path("quantized")) == outputs_of(Path("clean"))
    assert not list(Path("quantized").rglob("run-*"))


def test_a_cluster_survives_a_lost_worker_and_a_crash(models, faults, monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setenv("PYTHONPATH", str(outside.PROJECT))
    models(*"abcdefgh")
    run_batch("models", RECIPES, "data.npz", output="clean")
    with cluster(2, [Path("faults").absolute()]) as running:
        assert running.listening_hosts() == {"127.0.0.1"}
        command = batch_command("--scheduler", running.address)
        kill_after(command, Path("quantized"), 4, victim=running.workers[0])
        assert outputs_of(Path("quantized")) == outputs_of(Path("clean"))
        models("a", "crash")
        result = run_batch(["models/a.tflite", "models/crash.tflite"], "fp16", scheduler=running.address)
        assert statuses(result) == {"a_fp16": "done", "crash_fp16": "failed"} and running.workers[1].poll() is None
        with subprocess.Popen([*command, "-o", "lost"], stderr=subprocess.PIPE, text=True) as batch:
            while batch.poll() is None and not list(Path("lost").glob(".ai_quant/cache/*")):
                time.sleep(0.01)
            running.scheduler.kill()
            assert "run the batch again" in batch.communicate(timeout=90)[1]
        monkeypatch.setattr("ai_quant.app.batch.pools.CONNECT_SECONDS", 0.5)
        with pytest.raises(AiQuantError, match="no Dask scheduler answers"):
            run_batch("models", scheduler=running.address)


def test_a_cluster_that_has_lost_its_last_worker_says_so_and_times_out(models, monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setenv("PYTHONPATH", str(outside.PROJECT))
    models(*"abcdefgh")
    with cluster(1) as running:
        command = batch_command("--scheduler", running.address, "--timeout", "5")
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as batch:
            processes.wait_for(lambda: list(Path("quantized").glob(".ai_quant/cache/*")))
            running.workers[0].kill()
            notice, error = batch.communicate(timeout=90)[1].splitlines()
    assert "waits for one for up to 5 s" in notice and "has had no worker for 5 s" in error and batch.returncode == 2


def test_without_dask_the_message_says_how_to_get_it(models, monkeypatch):
    models("a")
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(AiQuantError, match=r"ai-quant\[dask\]"):
        run_batch("models", scheduler="unused", output="new/folder")
    assert not Path("new").exists()


def test_the_example_script(folder, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["batch_sweep.py", "sweep"])
    runpy.run_path(str(outside.PROJECT / "examples" / "batch_sweep.py"), run_name="__main__")
    chosen = Path(capsys.readouterr().out.split()[-1])
    recipe = chosen.stem.removeprefix("digits_")
    assert chosen.read_bytes() == ai_quant.quantize(example.MODEL, recipe, example.CALIBRATION).quantized_model
