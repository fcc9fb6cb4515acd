"""Text files, tokenizers, and the passages and calls that they become."""

import io
import json
import sys

import numpy as np
import pytest

import ai_quant
from ai_quant.errors import DataError
from ai_quant.language.documents import read_documents
from ai_quant.language.model import LanguageModel
from ai_quant.language.text import MOST_TOKENS, Text
from ai_quant.language.tokenizer import tokenizer_of_container, tokenizer_of_path
from ai_quant.litert.model.source import ModelSource
from tests.support import chat, language
from tests.support.containers import MODEL, container

HELLO = [{"role": "user", "content": "w7"}, {"role": "assistant", "content": "w8 w9"}]


def text_of(path, bundle=None):
    return Text(LanguageModel.open(ModelSource.open_whole(bundle or chat.bundle())), 10**9, path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_is_read_as_editors_save_it(tmp_path, encoding, newline):
    (tmp_path / "a.TXT").write_bytes(f"un café{newline}au lait".encode(encoding))
    (tmp_path / "b.jsonl").write_bytes(f'{{"text": "été"}}{newline}{newline}"two"{newline}'.encode(encoding))
    (tmp_path / "c.png").write_bytes(b"\0")
    assert read_documents(tmp_path) == ["un café\nau lait", "été", "two"]


@pytest.mark.parametrize(
    "record",
    [
        HELLO,
        {"messages": HELLO},
        {"conversations": [{"from": "human", "value": "w7"}, {"from": "gpt", "value": "w8 w9"}]},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "w7"}]}, HELLO[1]]},
        {"instruction": "w7", "input": "", "output": "w8 w9"},
    ],
)
def test_chats_go_through_the_containers_template(tmp_path, record):
    (tmp_path / "a.jsonl").write_text(json.dumps(record))
    (tmp_path / "a.json").write_text(json.dumps([record], indent=2))
    for name in ("a.jsonl", "a.json"):
        assert text_of(tmp_path / name).passages[0].tolist() == [1, 3, 7, 2, 4, 8, 9, 2]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b" \n", "holds no text"),
        ("a.txt", b"w5 w6 \0\1", "not text"),
        ("a.jsonl", b'"w5"\n{"text": ', "line 2.*not valid JSON"),
        ("a.jsonl", b'{"body": "w5"}', "neither a text nor a chat"),
        ("a.jsonl", b'{"messages": [5]}', "a message is not like"),
    ],
)
def test_bad_text_is_refused_by_name(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=f"{name}.*{message}"):
        ai_quant.quantize(chat.bundle(), "llm_wi4", tmp_path / name)


def test_a_long_text_is_sampled_and_the_check_gets_passages_that_no_fit_sees(tmp_path):
    (tmp_path / "a.txt").write_text(chat.text(200_000))
    text = text_of(tmp_path / "a.txt")
    assert 0.9 * MOST_TOKENS < sum(map(len, text.passages)) <= MOST_TOKENS
    _, checked = text.for_checking()
    assert len(checked) == 4 and not {own.tobytes() for own in checked} & {own.tobytes() for own in text.for_fitting}


def test_a_sentencepiece_model_and_prompt_affixes(tmp_path):
    import sentencepiece

    model = io.BytesIO()
    lines = (chat.text(20, seed) for seed in range(50))
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_writer=model, vocab_size=30, minloglevel=2)
    encode = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).encode
    affixes = chat.field(3, chat.field(1, chat.field(1, b"w1 ") + chat.field(2, b" w2")))
    metadata = chat.field(1, chat.field(1, chat.field(1, b"\x81\x02"))) + affixes
    bundle = container((chat.METADATA, None, metadata), (chat.SENTENCEPIECE, None, model.getvalue()))
    assert tokenizer_of_container(ModelSource(bundle)).tokens(HELLO[:1]) == [257, *encode("w1 w7 w2")]
    (tmp_path / "tokenizer.model").write_bytes(model.getvalue())
    assert tokenizer_of_path(tmp_path).tokens("w5 w6") == encode("w5 w6")


def test_only_the_users_text_cannot_do_without_the_tokenizer(tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text("w5 w6")
    damaged = container((chat.HUGGING_FACE, None, b"x" * 20), (MODEL, chat.DECODER, chat.decoder()))
    with pytest.raises(DataError, match="the tokenizer cannot be read"):
        ai_quant.quantize(damaged, "llm_wi4", tmp_path / "a.txt")
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(DataError, match=r"\[text\]"):
        ai_quant.quantize(chat.bundle(), "llm_wi4", tmp_path / "a.txt")
    (warning,) = ai_quant.quantize(chat.bundle(), "dynamic_wi8_afp32").warnings
    assert "not measured on text" in warning and "[text]" in warning


def test_a_padded_prefill_and_decode_give_the_predictions_of_a_full_prefill():
    model = LanguageModel.open(ModelSource(chat.bundle(True)))
    passage = np.random.default_rng(0).integers(0, chat.VOCABULARY, 41, np.int32)
    samples = [sample for sample, _ in model.calls(passage, 3)]
    assert [key for key, _ in samples] == ["prefill_16"] * 3 + ["decode"] * 3
    logits = np.concatenate(list(model.predict(samples, 10**6)))
    expected = chat.log_probabilities(chat.bundle(True), passage[:-1])[-3:]
    assert np.ptp(logits - expected, axis=1).max() < 1e-3


def test_a_model_without_a_cache_reads_whole_passages(tmp_path):
    (tmp_path / "a.txt").write_text(" ".join(f"w{5 + number * 7 % 150}" for number in range(300)))
    (tmp_path / "tokenizer.json").write_text(chat.TOKENIZER)
    data = ai_quant.TextFile(tmp_path / "a.txt", tmp_path)
    model = language.Decoder(layers=1).whole()
    plain, fitted = (ai_quant.quantize(model, r, data).report.language for r in ("dynamic_wi4b32_afp32", "llm_wi4"))
    assert fitted.tokens == 30 and fitted.kl_divergence < 0.5 * plain.kl_divergence
    (tmp_path / "a.txt").write_text("w5 w900")
    with pytest.raises(DataError, match="gives the token 900, and the model has only 200"):
        ai_quant.quantize(model, "llm_wi4", data)


def test_tables_and_arrays_of_tokens_are_not_taken_for_text(tmp_path):
    model, tokens = language.Decoder(layers=1).whole(), np.arange(64)[::-1].reshape(4, 16)
    np.savetxt(tmp_path / "tokens.txt", tokens, "%d", ",")
    np.save(tmp_path / "tokens.npy", tokens)
    for data in (tmp_path / "tokens.txt", tmp_path):
        assert ai_quant.quantize(model, "dynamic_wi8_afp32", data).report.measurement.evidence.count == 4


def test_exported_records_may_be_one_list_and_hold_nulls_and_broken_characters(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps([{"text": None}, {"text": "w5 \ud83d w6"}], indent=1))
    assert text_of(tmp_path / "a.jsonl").passages[0].tolist() == [1, 5, 0, 6]
