"""Save a checkpoint with the shape of a published chat model, and random weights. It serves to measure time and memory.

python shaped_checkpoint.py gemma3_270m FOLDER        with the tools of third_party/export.txt
"""

import sys

_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_GEMMA3 = {
    "vocab_size": 262144,
    "head_dim": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "sliding_window": 512,
    "max_position_embeddings": 32768,
}
SHAPES = {
    "gemma3_270m": _GEMMA3 | {"hidden_size": 640, "intermediate_size": 2048, "num_hidden_layers": 18},
    "gemma3_1b": _GEMMA3 | {"hidden_size": 1152, "intermediate_size": 6912, "num_hidden_layers": 26},
}


def save(shape: str, folder: str) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model("gemma3_text", **SHAPES[shape])).save_pretrained(folder)
    AutoTokenizer.from_pretrained(_TOKENIZER).save_pretrained(folder)


if __name__ == "__main__":
    save(*sys.argv[1:])
