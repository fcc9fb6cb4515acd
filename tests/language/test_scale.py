"""What large decoders need, on a tiny one: resuming, memory, and the time that is left."""

import io
import itertools
import os
import re
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import ai_quant
from ai_quant.algorithms import gptq, layerwise
from ai_quant.base import progress
from ai_quant.language import chat as runtime_chat
from ai_quant.language import check_text, own_text, resuming
from ai_quant.language import fit as decoder_fit
from ai_quant.language import text as language_text
from ai_quant.language.model import LanguageModel
from ai_quant.litert.model.source import ModelSource
from ai_quant.recipes import settings
from tests.support import chat

GROUPS = 4 * chat.LAYERS + 1


@pytest.fixture(autouse=True)
def _little_text(monkeypatch):
    monkeypatch.setitem(decoder_fit._TOKENS, "normal", 1152)
    monkeypatch.setattr(check_text, "PASSAGES", [chat.text(40, 50)])
    monkeypatch.setattr(runtime_chat, "is_installed", lambda: False)


@pytest.fixture
def cache(folder, monkeypatch):
    monkeypatch.setenv(resuming.FOLDER_VARIABLE, "cache")
    monkeypatch.setattr(resuming, "_LEAST_MODEL_BYTES", 0)
    monkeypatch.setattr(resuming.Journal, "is_due", lambda *_: True)
    return Path("cache", "unfinished_fits")


def fitted(bundle=None, recipe="llm_wi4", killed_at=None, **options):
    """Return the bytes, or None if the run is killed, and how many groups of layers it has encoded."""
    calls = itertools.count()
    encode = layerwise.encode_together

    def counting(*arguments):
        if next(calls) == killed_at:
            raise KeyboardInterrupt
        return encode(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(layerwise, "encode_together", counting)
        patch.setenv("AI_QUANT_THREADS", "1" if killed_at else "2")
        try:
            return ai_quant.quantize(bundle or chat.bundle(), recipe, **options).quantized_model, next(calls)
        except KeyboardInterrupt:
            return None, killed_at


@pytest.mark.parametrize(("recipe", "kills"), [("llm_wi4", [1, 2, 2]), ("llm_wi4", [GROUPS - 1]), ("llm_wi8", [4])])
def test_a_killed_fit_goes_on_at_its_last_layer_to_the_same_bytes_and_leaves_nothing(cache, monkeypatch, recipe, kills):
    whole, count = fitted(recipe=recipe)
    assert count == GROUPS and not list(cache.iterdir())
    for killed_at in kills:
        fitted(recipe=recipe, killed_at=killed_at)
    assert os.name == "nt" or {path.stat().st_mode & 0o077 for path in cache.iterdir()} == {0}
    monkeypatch.delattr(own_text, "_continue")
    assert fitted(recipe=recipe) == (whole, GROUPS - sum(kills))
    assert not list(cache.iterdir())


def test_nothing_is_taken_over_from_other_weights_text_or_formats(cache):
    Path("notes.txt").write_text(chat.text(100))
    fitted(killed_at=4)
    changed = bytearray(chat.bundle())
    changed[chat.bundle().index(next(own for own in chat.weights().values() if own.ndim == 2).tobytes())] ^= 1
    assert [fitted(bytes(changed))[1], fitted(data="notes.txt")[1], fitted(recipe="llm_wi8")[1]] == [GROUPS] * 3


@pytest.mark.parametrize("name", ["place", "layer1", "text"])
@pytest.mark.parametrize("share", [0, 0.5])
def test_a_damaged_save_is_done_again(cache, name, share):
    whole, _ = fitted()
    fitted(killed_at=3)
    (path,) = cache.glob(f"*/{name}.npz")
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    assert fitted()[0] == whole


def test_a_cache_that_cannot_be_written_does_not_stop_the_fit_and_old_saves_go(cache):
    fitted(killed_at=3)
    for path in cache.iterdir():
        os.utime(path, (0, time.time() - 8 * 24 * 3600))
    whole, count = fitted()
    assert count == GROUPS
    cache.rmdir()
    cache.write_text("")
    assert fitted()[0] == whole


def test_the_memory_follows_the_machine_and_a_weaker_fit_names_the_budget_that_mends_it(monkeypatch):
    monkeypatch.setattr(gptq, "_PART_MULTIPLE", 32)
    monkeypatch.setattr(gptq, "_BYTES_PER_ENTRY", 400)
    monkeypatch.setattr(language_text, "_LEAST_TOKENS", 96)
    full = ai_quant.quantize(chat.bundle(), "llm_wi4")
    assert not full.warnings
    monkeypatch.setattr(settings, "machine_memory", lambda: 4_000_000)
    weak = ai_quant.quantize(chat.bundle(), "llm_wi4")
    said = " ".join(weak.warnings)
    assert "in place of 1,152" in said and f"rounded {chat.LAYERS} layers in runs of columns" in said
    enough = max(map(int, re.findall(r"--memory (\d+)MB", said)))
    assert not ai_quant.quantize(chat.bundle(), "llm_wi4", memory=f"{enough}MB").warnings


def test_the_model_writes_the_same_text_in_any_memory():
    model = LanguageModel.open(ModelSource(chat.bundle()))
    text = language_text.Text(model, 10**9)
    roomy, tight = (own_text.write_passages(text.batched, text.tokenizer, 192, own) for own in (10**9, 250_000))
    assert np.array_equal(roomy, tight) and len(np.unique(roomy)) > 20


@pytest.mark.parametrize("vocabulary", [5, 512, 1300])
def test_tokens_are_drawn_by_their_probabilities(vocabulary):
    logits = 3 * np.random.default_rng(0).standard_normal(vocabulary, np.float32)
    logits[[1, -2]] = -np.inf
    draws = (np.arange(2000) + 0.5) / 2000
    tokens = own_text.sample_tokens(np.tile(logits, (len(draws), 1)), draws)
    odds = np.exp(logits)
    assert np.abs(np.bincount(tokens, minlength=vocabulary) - len(draws) * odds / odds.sum()).max() <= 1.01


def test_the_bars_tell_the_time_that_is_left(monkeypatch):
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0)
    monkeypatch.setattr(sys, "stderr", screen := io.StringIO())
    monkeypatch.setattr("tqdm.tqdm.monitor_interval", 0)  # or its thread would outlive the test
    screen.isatty = lambda: True
    for costs in (None, [1, 7, 2]):
        for _ in progress.track(range(3), "plain" if costs is None else "weighed", "layer", costs=costs):
            time.sleep(0.11)
    assert re.search(r"plain: +67%.*<00:0", screen.getvalue()) and re.search(r"weighed: +80%.*<00:0", screen.getvalue())
