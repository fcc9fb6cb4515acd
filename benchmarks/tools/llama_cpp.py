"""Quantize a Llama-shaped Hugging Face model with llama.cpp, and give each file's size and KL from float.

    python llama_cpp.py OUT_DIR calibration.txt heldout.txt [MORE.txt ...] [--model REPOSITORY]

The importance matrix comes from the first text. Windows and scoring are those of chat_judge.py. The
figures go to OUT_DIR/figures.json.

It needs the tools of third_party/export.txt, and llama.cpp:

    micromamba create -p DIR -c conda-forge "llama.cpp=*=cpu*"    # and put DIR/bin on PATH

That package has no Hugging Face converter, so this writes the GGUF file, for byte-level BPE models like SmolLM2.
"""

import argparse
import json
import re
import subprocess
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

WINDOW, WINDOWS = 256, 8
TYPES = ["IQ4_NL", "Q4_K_M", "Q5_K_M"]


def interleave_rotary_pairs(weight: np.ndarray, heads: int) -> np.ndarray:
    """Hugging Face rotates the two halves of a head against each other, and llama.cpp neighbouring rows."""
    return weight.reshape(heads, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)


def add_tokenizer(writer: gguf.GGUFWriter, tokenizer: dict[str, Any], config: dict[str, Any]) -> None:
    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    special = {token["content"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if t in special else gguf.TokenType.NORMAL for t in tokens])
    writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)


def write_float(repository: str, path: Path) -> None:
    config = json.loads(Path(hf_hub_download(repository, "config.json")).read_bytes())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    add_tokenizer(writer, json.loads(Path(hf_hub_download(repository, "tokenizer.json")).read_bytes()), config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(hf_hub_download(repository, "model.safetensors")).items():
        weight, role = tensor.float().numpy(), name.split(".")[-2]
        if role in heads:
            weight = interleave_rotary_pairs(weight, heads[role])
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def run(*command: object) -> str:
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, errors="replace", check=True)
    return done.stdout + done.stderr


def perplexity(model: Path, logits: Path, *flags: object) -> str:
    window = "-c", WINDOW, "-b", WINDOW, "--chunks", WINDOWS
    return run("llama-perplexity", "-m", model, *window, "--kl-divergence-base", logits, *flags)


def main(out: Path, calibration: Path, texts: list[Path], repository: str) -> None:
    out.mkdir(parents=True, exist_ok=True)
    original, importance = out / "float.gguf", out / "importance.gguf"
    write_float(repository, original)
    run("llama-imatrix", "-m", original, "-f", calibration, "-o", importance, "-c", WINDOW, "--process-output")
    logits = [out / f"{number}.logits" for number in range(len(texts))]
    for text, path in zip(texts, logits, strict=True):
        print(text.name, re.findall(r"PPL = [\d.]+", perplexity(original, path, "-f", text))[-1], flush=True)
    figures = {}
    for kind in TYPES:
        model = out / f"{kind}.gguf"
        run("llama-quantize", "--imatrix", importance, original, model, kind)
        scores = [re.findall(r"Mean +KLD: +([\d.]+)", perplexity(model, path, "--kl-divergence"))[0] for path in logits]
        figures[kind] = {"bytes": model.stat().st_size, "divergences": list(map(float, scores))}
    (out / "figures.json").write_text(json.dumps(figures))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("calibration", type=Path)
    parser.add_argument("texts", type=Path, nargs="+")
    parser.add_argument("--model", dest="repository", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    main(**vars(parser.parse_args()))
