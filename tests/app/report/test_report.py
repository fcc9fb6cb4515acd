"""The report and the notebook views, in a real browser."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

import ai_quant
from ai_quant.app.report.page import Panel, Table
from ai_quant.app.report.plots import frontier_svg
from ai_quant.litert.model.builder import Builder
from ai_quant.litert.model.writer import model_bytes
from tests.support import damaged, litert
from tests.support.fast import quantized
from tests.support.nets import Net, options

STATIC = "static_wi8_ai8"
# If any of these became markup, the page would gain an element of the class "planted".
HOSTILE = (
    '<img class="planted" src="planted.png">',
    '</pre></code></td><script class="planted">document.title = "planted"</script>',
    "{{ 7 * 7 }} $x^$ &amp; \u202e<b class='planted'>",
    '"><style class="planted">' + "long" * 100,
)
COUNT_UNREADABLE = """() => [...document.querySelectorAll('svg text, td, p')].filter(element => {
    const box = element.getBoundingClientRect();
    return box.width > 0 && box.height < 9;
}).length"""


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("no Chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield (opened := playwright.chromium.launch(executable_path=program))
        opened.close()


@pytest.fixture
def show(browser):
    """Opens a file with all its folds open. The test fails if the page asks for anything else, or logs an error."""
    trouble, pages = [], []

    def visit(path, width=1000, scheme="light"):
        pages.append(page := browser.new_page(viewport={"width": width, "height": 800}, color_scheme=scheme))
        page.on("request", lambda request: request.url == path.as_uri() or trouble.append(request.url))
        page.on("console", lambda message: trouble.append(message.text))
        page.goto(path.as_uri())
        page.evaluate("document.querySelectorAll('details').forEach(fold => fold.open = true)")
        return page

    yield visit
    for page in pages:
        page.close()
    assert not trouble


@pytest.fixture(scope="module")
def broken(tmp_path_factory):
    model, data = damaged.with_outlier(HOSTILE)
    result = ai_quant.quantize(model, STATIC, data, allow_inaccurate=True)
    comparison = ai_quant.compare(model, result, data)
    comparison.save_report(path := tmp_path_factory.mktemp("report") / "report.html")
    return model, data, result, comparison, path


def test_the_verdict_comes_first_and_names_stay_text(show, broken):
    page = show(broken[-1])
    assert page.inner_text("body").startswith("The quantized model is ruined")
    assert page.locator(".planted, script").count() == 0 and page.title().startswith("Quantization report")
    assert page.locator(".aq-layer code").first.inner_text() == HOSTILE[1]
    assert HOSTILE[2].replace("\u202e", "\\u202e") in page.inner_text("body")
    assert page.locator(".aq-layer svg:visible").count() == page.locator(".aq-layer").count() == 3
    assert page.locator("h2").all_inner_texts() == [
        "Error along the graph",
        "The layers that do the most harm",
        "The fix",
        "Where the bytes are",
    ]


def test_rules_copied_from_the_page_fix_the_model(show, broken, cli, tmp_path):
    model, data, _, comparison, path = broken
    page = show(path)
    start = cli(f"recipes {STATIC}")[0].rstrip().removesuffix("]")
    for block, before, after in (
        (".aq-fix", f"{start},", "]"),
        (".aq-layer pre", f"{start},", "]"),
        (".aq-recipe", "", ""),
    ):
        page.locator(block).first.click()
        (tmp_path / "fixed.json").write_text(before + page.evaluate("getSelection().toString()") + after)
        assert (
            comparison.snr_db < 15 < 30 < litert.worst_snr(model, quantized(model, tmp_path / "fixed.json", data), data)
        )


@pytest.mark.parametrize(("width", "scheme"), [(340, "dark"), (1200, "light")])
def test_it_is_readable_at_any_width_in_light_and_dark(show, broken, width, scheme):
    page = show(broken[-1], width, scheme)
    assert page.evaluate("document.documentElement.scrollWidth") == width
    assert page.evaluate(COUNT_UNREADABLE) == 0

    def lightness(selector, name):
        colour = page.evaluate(f"getComputedStyle(document.querySelector('{selector}')).{name}")
        return np.mean(json.loads(f"[{colour[4:-1]}]"))

    background = lightness("body", "backgroundColor")
    assert (background > 128) == (scheme == "light")
    assert min(abs(lightness(*ink) - background) for ink in (("p", "color"), ("svg text", "fill"))) > 180


def test_notebook_views_show_their_values_and_leave_the_page_alone(show, broken, tmp_path):
    model, data, result, comparison, _ = broken
    frontier = frontier_svg([(1000, 9.0), (2000, 30.0)], (2000, 30.0), HOSTILE[0] + "$x^$", 2500, 25.0)
    views = {
        "Verified: it runs in LiteRT": result._repr_html_(),
        "static int8, int8 weights per channel": ai_quant.explain(model, STATIC, data)._repr_html_(),
        "float32 constants": ai_quant.inspect(model)._repr_html_(),
        "5 tensors over 24 samples": ai_quant.calibrate(model, data)._repr_html_(),
        "Error along the graph": comparison._repr_html_(),
        "size limit": Panel(HOSTILE[1], HOSTILE, [frontier], [Table(HOSTILE[0], HOSTILE, [HOSTILE])]).fragment(),
    }
    host = '<!DOCTYPE html><meta charset="utf-8"><h2>host</h2><table><tr><td>cell</table>'
    styles = "[...document.querySelectorAll('body > h2, body > table td')].map(e => e.getBoundingClientRect().toJSON())"
    (tmp_path / "empty.html").write_text(host)
    (tmp_path / "views.html").write_text(host + "".join(views.values()), encoding="utf-8")
    page = show(tmp_path / "views.html")
    for wanted, shown in zip(views, page.locator(".aq").all_inner_texts(), strict=True):
        assert wanted in shown
    assert page.locator(".planted").count() == 0
    assert page.evaluate(styles) == show(tmp_path / "empty.html").evaluate(styles)


def test_the_page_is_the_same_each_time(broken):
    *_, comparison, path = broken
    comparison.save_report(again := path.with_name("again.html"))
    assert again.read_bytes() == path.read_bytes()


def test_the_report_of_2000_ops_with_long_names_is_under_2_mb(tmp_path):
    net, random = Builder(), np.random.default_rng(0)
    x = net.input("x", (1, 16))
    for index in range(2000):
        y = net.tensor(f"model/block_{index}/dense/MatMul;" + "model/block/batch_normalization/Fused;" * 8, (1, 16))
        weights = net.constant(f"w{index}", np.linalg.qr(random.normal(size=(16, 16)))[0].astype(np.float32))
        net.add_op("FULLY_CONNECTED", [x, weights, None], [y], options=options("FullyConnected"))
        x = y
    net.end_subgraph({"y": x})
    model = model_bytes(net.graph())
    comparison = ai_quant.compare(model, quantized(model, "weight_only_wi4_afp32"), random.normal(size=(1, 16)))
    assert len(comparison.layers) == 2001
    # The largest page has every layer in need of a rule.
    layers = tuple(replace(layer, is_bad=layer.fix is not None) for layer in comparison.layers)
    replace(comparison, layers=layers, recipe=[]).save_report(tmp_path / "deep.html")
    assert (tmp_path / "deep.html").stat().st_size < 2e6


def test_constant_and_broken_values_still_give_a_report(tmp_path):
    def network(kind):
        net = Net()
        x = net.feed("x", (1, 8))
        return net.model(net.binary("MUL", x, 0.0, name="zero"), net.op(kind, x, name="root")), net.data

    (model, data), (failing, _) = network("ABS"), network("SQRT")
    comparison = ai_quant.compare(model, failing, data)
    assert comparison.verdict.grade == "poor" and "NaN" in comparison.verdict.reason
    comparison.save_report(tmp_path / "report.html")
    assert "NaN or infinity" in (tmp_path / "report.html").read_text()
    json.dumps(comparison.to_json(), allow_nan=False)


def test_both_commands_write_the_report(cli, folder):
    answer, _ = cli("quantize model.tflite -r dynamic_wi4_afp32 -d data.npz -o q.tflite --report a.html --json")
    assert answer["report"] == "a.html" and "The whole recipe" in (folder / "a.html").read_text()
    assert "wrote b.html" in cli("compare model.tflite q.tflite -d data.npz --report b.html --min-snr 60", status=1)[0]
    assert "int4 weights are too coarse" in (folder / "b.html").read_text()
    for report in ("a.html", "new.tflite", "data.npz --force"):
        cli(f"quantize model.tflite -d data.npz -o new.tflite --report {report}", status=2)
    assert not (folder / "new.tflite").exists()
