"""Export a Hugging Face chat model as a float .litertlm container. It needs the tools of third_party/export.txt.

python export_chat_model.py HuggingFaceTB/SmolLM2-135M-Instruct model.litertlm [--separate-embedder]
"""

import argparse
import tempfile
from pathlib import Path

# LiteRT-LM hands the template a list of parts, where Hugging Face's templates expect a string.
_CONTENT = "message['content']"
_CONTENT_AS_TEXT = f"({_CONTENT} if {_CONTENT} is string else {_CONTENT} | map(attribute='text') | join)"


def export(repository: str, output: Path, separate_embedder: bool) -> None:
    from litert_torch.generative.export_hf.export import export as export_hf
    from transformers import AutoTokenizer

    with tempfile.TemporaryDirectory(dir=output.parent) as folder:
        template = Path(folder, "template.jinja")
        original = AutoTokenizer.from_pretrained(repository).get_chat_template()
        template.write_text(original.replace(_CONTENT, _CONTENT_AS_TEXT), encoding="utf-8")
        export_hf(
            repository,
            folder,
            prefill_lengths=[128],
            cache_length=512,
            quantization_recipe="none",
            externalize_embedder=separate_embedder,
            jinja_chat_template_override=str(template),
        )
        Path(folder, "model.litertlm").replace(output)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("repository")
    parser.add_argument("output", type=Path)
    parser.add_argument("--separate-embedder", action="store_true", help="the table gets a section of its own")
    export(**vars(parser.parse_args()))
