"""Chat models as people ship them: with external weights, as .task bundles, with other models, with any template."""

import functools
import io
import json
import subprocess
import zipfile
from pathlib import Path

import pytest
import sentencepiece

import ai_quant
from ai_quant.errors import ModelError, NothingToQuantizeError, OutputError
from ai_quant.language import chat as runtime_chat
from ai_quant.language import check_text
from ai_quant.language import fit as decoder_fit
from ai_quant.language.tokenizer import tokenizer_of_container, tokenizer_of_path
from ai_quant.litert.model.source import ModelSource
from benchmarks.judges import WITHOUT_NETWORK
from tests.support import chat, litert, outside
from tests.support.chat import DECODER, EMBEDDER, field
from tests.support.containers import MODEL, WEIGHTS, container, contents, externalized, files_of, task
from tests.support.nets import two_layers

PLAIN = "dynamic_wi4b32_afp32"
ENCODER, SAMPLES = two_layers()
HELLO = [{"role": "user", "content": "w5 w6 w7"}]
TURNS = "{%% for m in messages %%}{{ m.role }} %s </s> {%% endfor %%}assistant "
ONLY_PARTS = TURNS % "{% for part in m.content %}{{ part.text }}{% endfor %}"
SPELT_START = field(1, field(2, b"<s>")) + field(2, field(2, b"</s>")) + bytes([5 << 3, chat.CONTEXT])
# Prints what LiteRT-LM makes of each file.
RUNTIME = """
import json, sys, litert_lm
answers = []
for path in sys.argv[1:]:
    with litert_lm.Engine(path, litert_lm.Backend.CPU(thread_count=1), cache_dir=":nocache") as engine:
        greedy = litert_lm.SamplerConfig(top_k=1)
        with engine.create_conversation(sampler_config=greedy, max_output_tokens=4) as conversation:
            prompt = conversation.render_message_to_string("w5 w6 w7")
            reply = "".join(part["text"] for part in conversation.send_message("w5 w6 w7")["content"])
        answers.append({"tokens": [engine.bos_token_id, *engine.tokenize(prompt)], "reply": reply})
print(json.dumps(answers))
"""


@pytest.fixture(autouse=True)
def _little_text(monkeypatch):
    monkeypatch.setitem(decoder_fit._TOKENS, "normal", 288)
    monkeypatch.setattr(check_text, "PASSAGES", [chat.text(40, 50)])
    monkeypatch.setattr(runtime_chat, "is_installed", lambda: False)  # it may report its use over the network


@functools.cache
def pieces():
    """A SentencePiece model with as many pieces as the decoder has tokens. "<s>" is its control piece 1."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*chat.WORDS[3:], "w1", "w2"]),
        model_writer=model,
        model_type="word",
        normalization_rule_name="identity",
        vocab_size=chat.VOCABULARY,
        minloglevel=2,
    )
    return model.getvalue()


def chat_task(metadata=chat.LLM_METADATA, **options):
    return task(
        {"TF_LITE_PREFILL_DECODE": chat.decoder(), "TOKENIZER_MODEL": pieces(), "METADATA": metadata}, **options
    )


def with_template(template):
    metadata = SPELT_START + field(6, field(1, b"")) + field(7, template.encode())
    return container(
        (chat.METADATA, None, metadata), (chat.SENTENCEPIECE, None, pieces()), (MODEL, DECODER, chat.decoder())
    )


def chat_container(*sections, separate_embedder=False):
    metadata, tokenizer, *_ = contents(chat.bundle(separate_embedder))
    return container((chat.METADATA, None, metadata), (chat.HUGGING_FACE, None, tokenizer), *sections)


def with_external_weights(**options):
    """The weights come before their model, and another section after it."""
    model, weights = externalized(chat.decoder(), **options)
    return chat_container((WEIGHTS, DECODER, weights), (MODEL, DECODER, model), (1, None, b"last"))


def test_external_weights_give_the_result_of_inline_ones_and_their_section_goes():
    given = with_external_weights()
    result = ai_quant.quantize(given, "llm_wi4")
    expected = ai_quant.quantize(chat.bundle(), "llm_wi4")
    assert contents(result.quantized_model) == [*contents(expected.quantized_model), b"last"]
    assert result.report.float_bytes == len(given) and "now within its model" in result.details()
    compared = ai_quant.compare(given, result, layers=False)
    assert str(compared.verdict) == str(ai_quant.compare(chat.bundle(), expected, layers=False).verdict)
    sizes = ai_quant.inspect(given).bytes_by_kind
    assert (
        sum(sizes.values()) == len(given)
        and ai_quant.inspect(given).bytes_by_op == ai_quant.inspect(chat.bundle()).bytes_by_op
    )


def test_weights_that_a_kept_model_shares_stay():
    embedder, table = externalized(chat.embedder(), group=f"tflite_weights:{DECODER}")
    decoder, weights = externalized(chat.decoder(True), table)
    given = chat_container((MODEL, DECODER, decoder), (WEIGHTS, DECODER, weights), (MODEL, EMBEDDER, embedder))
    assert contents(ai_quant.quantize(given, {DECODER: PLAIN}).quantized_model)[3:] == [weights, embedder]
    both = ai_quant.quantize(given, PLAIN).quantized_model
    assert contents(both) == contents(ai_quant.quantize(chat.bundle(True), PLAIN).quantized_model)


def test_external_weights_that_cannot_be_read_are_refused():
    with pytest.raises(NothingToQuantizeError, match="nothing to quantize"):
        ai_quant.quantize(with_external_weights(packing="tiled"), PLAIN)
    model, weights = externalized(chat.decoder())
    with pytest.raises(ModelError, match="truncated or damaged"):
        ai_quant.quantize(chat_container((MODEL, DECODER, model), (WEIGHTS, DECODER, weights[:-100])), PLAIN)


@pytest.mark.parametrize("make", [with_external_weights, chat_task])
def test_tune_fills_a_limit_on_the_whole_file(make):
    assert 180_000 < len(ai_quant.tune(make(), max_size=200_000).quantized_model) <= 200_000


@pytest.mark.parametrize("is_aligned", [True, False])
def test_a_task_bundle_gives_a_task_bundle(folder, is_aligned):
    given = chat_task(is_aligned=is_aligned)
    Path("m.task").write_bytes(given)
    result = ai_quant.quantize("m.task", PLAIN)
    written, model = result.quantized_model, ai_quant.quantize(chat.decoder(), PLAIN).quantized_model
    assert files_of(written) == {**files_of(given), "TF_LITE_PREFILL_DECODE": model}
    assert written.index(model) % 16 == 0 and written.index(b"PK") == given.index(b"PK")
    assert len(written) - len(model) == pytest.approx(len(given) - len(chat.decoder()), abs=200)
    assert result.path.suffix == ".task" and result.report.language.kl_divergence > 0
    with pytest.raises(OutputError, match=r"the result is a task bundle; write it to o\.task"):
        result.export_model("o.litertlm")


def test_a_bundle_of_vision_models_keeps_their_names_and_their_label_files(folder):
    labelled = ENCODER + task({"labels.txt": b"cat"}, is_aligned=False)
    Path("hands.task").write_bytes(task({"a.tflite": labelled, "b.tflite": ENCODER, "geometry.binarypb": b"123"}))
    files = files_of(ai_quant.quantize("hands.task", "dynamic_wi8_afp32").quantized_model)
    assert list(files) == ["a.tflite", "b.tflite", "geometry.binarypb"] and files["geometry.binarypb"] == b"123"
    assert files_of(files["a.tflite"]) == {"labels.txt": b"cat"}
    assert files["b.tflite"] == ai_quant.quantize("hands.task#b.tflite", "dynamic_wi8_afp32").quantized_model
    assert len(files["b.tflite"]) < len(ENCODER) and litert.worst_snr(ENCODER, files["a.tflite"], SAMPLES) > 30


def flipped(content, position):
    return content[:position] + bytes([content[position] ^ 1]) + content[position + 1 :]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: chat_task()[:-30], "the ZIP is truncated or damaged"),
        (lambda: chat_task()[:9000] + chat_task()[9100:], "the ZIP is truncated or damaged"),
        (lambda: flipped(chat_task(), 300_000), "fails its checksum"),
        (lambda: chat_task(compression=zipfile.ZIP_DEFLATED), "compressed or encrypted files .*zip -0"),
        (lambda: task({"inner.task": chat_task()}), "a ZIP archive of inner.task; extract"),
        (lambda: task({str(number): b"" for number in range(1025)}), "over 1024 sections"),
    ],
)
def test_a_bad_bundle_gets_a_short_error(make, message):
    with pytest.raises(ModelError, match=message):
        ai_quant.quantize(make(), PLAIN)


def test_mediapipes_metadata_gives_the_start_token_and_the_turns():
    encode = sentencepiece.SentencePieceProcessor(model_proto=pieces()).encode
    start = field(5, b"</s>") + field(6, b"<s>")
    turn = field(2, b"user ") + field(3, b" assistant")
    by_role = field(1, field(2, b"user ") + field(3, b" w9 ")) + field(2, field(2, b"assistant"))
    for metadata, prompt in [
        (start + field(8, turn), "user w5 w6 w7 assistant"),
        (start + b"\x8a\x01" + bytes([len(by_role)]) + by_role, "user w5 w6 w7 w9 assistant"),
        (start + field(8, turn) + field(7, b"\x01"), "userĠw5Ġw6Ġw7Ġassistant"),
    ]:
        assert tokenizer_of_container(ModelSource(chat_task(metadata))).tokens(HELLO, True) == [1, *encode(prompt)]


@pytest.mark.parametrize(
    "content",
    [
        "{% for part in m.content %}{{ part.text }}{% endfor %}",
        "{{ m.content[0].text }}",
        "{{ m.content }}",
        "{{ m.content | trim }}",
        "{{ '' + m.content }}",
        "{{ m.content if m.content is string else '' }}",
    ],
)
def test_a_template_gets_the_content_that_it_can_read_after_the_real_start_token(folder, content):
    expected = [1, *sentencepiece.SentencePieceProcessor(model_proto=pieces()).encode("user w5 w6 w7 </s> assistant")]
    assert tokenizer_of_container(ModelSource(with_template(TURNS % content))).tokens(HELLO, True) == expected
    Path("tokenizer.model").write_bytes(pieces())
    config = {"bos_token": {"content": "<s>"}, "chat_template": "{{ bos_token }}" + TURNS % content}
    Path("tokenizer_config.json").write_text(json.dumps(config))
    assert tokenizer_of_path(".").tokens(HELLO, True) == expected


OTHERS = ("tf_lite_vision_encoder", "tf_lite_vision_adapter", "tf_lite_end_of_audio", "tf_lite_unheard_of")


def multimodal():
    encoder, weights = externalized(ENCODER)
    return chat_container(
        (MODEL, DECODER, chat.decoder(True)),
        (MODEL, EMBEDDER, chat.embedder()),
        *((MODEL, model_type, ENCODER) for model_type in OTHERS),
        (MODEL, "tf_lite_audio_encoder_hw", encoder),
        (WEIGHTS, "tf_lite_audio_encoder_hw", weights),
        (99, None, b"new"),
    )


@pytest.mark.parametrize("recipe", ["llm_wi4", "auto", "tune"])
def test_models_that_text_cannot_judge_are_kept_and_named(recipe):
    given = multimodal()
    result = (
        ai_quant.tune(given, max_size=len(given) - 500_000) if recipe == "tune" else ai_quant.quantize(given, recipe)
    )
    before, after = contents(given), contents(result.quantized_model)
    assert after[4:] == before[4:] and all(len(after[i]) < len(before[i]) / 2 for i in (2, 3))
    assert "kept as it is: tf_lite_vision_encoder" in str(result.report)
    assert str(result.report).startswith("kept: KL divergence")


def test_an_encoder_is_quantized_if_it_has_a_recipe_or_samples_of_its_own(folder):
    Path("notes.txt").write_text(chat.text(700))
    named = ai_quant.quantize(multimodal(), {"default": "llm_wi8", OTHERS[0]: "dynamic_wi8_afp32"})
    sampled = ai_quant.quantize(multimodal(), "auto", {DECODER: "notes.txt", OTHERS[0]: SAMPLES})
    for result in (named, sampled):
        encoder, adapter = contents(result.quantized_model)[4:6]
        assert adapter == ENCODER != encoder and litert.worst_snr(ENCODER, encoder, SAMPLES) > 30
    assert sampled.report.language.text == "held-out parts of notes.txt"


def test_litert_lm_answers_with_each_result_and_reads_the_tokens_that_the_fit_read(folder):
    python = outside.python_with("chat")
    outside.need_isolation()
    given = {"a.litertlm": with_external_weights(), "b.task": chat_task(), "c.litertlm": with_template(ONLY_PARTS)}
    for name, content in given.items():
        Path(f"float_{name}").write_bytes(content)
        ai_quant.quantize(content, "llm_wi4", output=name)
    names = [*given, *(f"float_{name}" for name in given)]
    done = subprocess.run([*WITHOUT_NETWORK, python, "-c", RUNTIME, *names], capture_output=True)
    assert done.returncode == 0, done.stderr[-2000:]
    for name, answer in zip(names, json.loads(done.stdout), strict=True):
        assert answer["reply"].strip()
        assert answer["tokens"] == tokenizer_of_path(name).tokens(HELLO, True)
