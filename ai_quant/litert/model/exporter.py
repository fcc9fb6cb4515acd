"""Have litert-torch export a checkpoint's text model in float. It runs as a child: `-m exporter CHECKPOINT FOLDER`."""

import re
import sys
from pathlib import Path
from typing import Any

from ai_quant.base.children import Watchdog
from ai_quant.errors import one_line

_MOST_CONTEXT = 4096  # the exporter's default
# Of a checkpoint. The usual conversion takes 12 times its bytes of bfloat16, and the lightweight one 3 times.
_LIGHTWEIGHT_FROM_BYTES = 1 << 30
# LiteRT-LM gives a message's content as a list of parts, and the templates of text models expect a string.
PARTS_TO_TEXT = (
    "{%- set joined = namespace(messages=[]) -%}"
    "{%- for message in messages -%}"
    "{%- set parts = message.content -%}"
    "{%- if parts is sequence and parts is not string and not parts | rejectattr('text', 'defined') | list -%}"
    "{%- set joined.messages = joined.messages + [dict(message, content=parts | map(attribute='text') | join)] -%}"
    "{%- else -%}"
    "{%- set joined.messages = joined.messages + [message] -%}"
    "{%- endif -%}"
    "{%- endfor -%}"
    "{%- set messages = joined.messages %}"
)
_PROBE = "a message for the template"
_HEADER_BYTES = 1 << 14
# What differs between two exports, each with a stand-in of its length. A result's UUID follows from its models.
_STAMPS = {
    rb"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6}": b"1970-01-01T00:00:00.000000",
    rb"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}": b"00000000-0000-4000-8000-000000000000",
}


def export(checkpoint: str, folder: Path, **options: Any) -> Path:
    """Write the container into `folder`, and return its path. `options` are those of litert-torch's exporter."""
    from transformers import AutoConfig, AutoTokenizer

    config = AutoConfig.from_pretrained(checkpoint, trust_remote_code=False).get_text_config()
    template = _template(AutoTokenizer.from_pretrained(checkpoint, trust_remote_code=False))
    if template:
        (folder / "template.jinja").write_text(template, encoding="utf-8")
    has_experts = any(getattr(config, name, None) for name in ("num_experts", "num_local_experts"))
    size = sum(file.stat().st_size for file in Path(checkpoint).glob("*.safetensors"))
    defaults = {
        "quantization_recipe": "none",
        "cache_length": min(getattr(config, "max_position_embeddings", None) or _MOST_CONTEXT, _MOST_CONTEXT),
        "externalize_embedder": bool(getattr(config, "hidden_size_per_layer_input", None)),  # which it then needs
        "moe_exports_implementation": "litert_moe_sequential" if has_experts else None,
        "experimental_lightweight_conversion": size >= _LIGHTWEIGHT_FROM_BYTES,
        "jinja_chat_template_override": str(folder / "template.jinja") if template else None,
    }
    from litert_torch.generative.export_hf.export import export as export_hf

    export_hf(checkpoint, str(folder), trust_remote_code=False, **(defaults | options))
    output = folder / "model.litertlm"
    with output.open("r+b") as file:
        header = file.read(_HEADER_BYTES)
        for pattern, stand_in in _STAMPS.items():
            header = re.sub(pattern, stand_in, header)
        file.seek(0)
        file.write(header)
    return output


def _template(tokenizer: Any) -> str | None:
    """Return the chat template for LiteRT-LM, or None for a model that has none, or whose own reads only parts."""
    if not tokenizer.chat_template:
        return None
    reads_text = _PROBE in tokenizer.apply_chat_template([{"role": "user", "content": _PROBE}], tokenize=False)
    return PARTS_TO_TEXT + tokenizer.get_chat_template() if reads_text else None


if __name__ == "__main__":
    Watchdog()
    try:
        export(sys.argv[1], Path(sys.argv[2]))
    except Exception as error:  # the libraries raise every kind, and the parent shows the last line
        is_code = "trust_remote_code" in str(error)
        sys.exit("\nit needs code of its own, which ai_quant never runs" if is_code else f"\n{one_line(error, 240)}")
