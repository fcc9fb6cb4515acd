"""Export a Hugging Face chat model as a float .litertlm container. It needs the tools of third_party/export.txt.

python -m benchmarks.tools.export_chat_model HuggingFaceTB/SmolLM2-135M-Instruct model.litertlm [--context TOKENS]
"""

import argparse
import tempfile
from pathlib import Path

from ai_quant.litert.model import exporter

_CONTEXT = 512  # twice the window that is scored


def export(repository: str, output: Path, context: int) -> None:
    with tempfile.TemporaryDirectory(dir=output.parent) as folder:
        exporter.export(repository, Path(folder), cache_length=context).replace(output)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("repository")
    parser.add_argument("output", type=Path)
    parser.add_argument("--context", type=int, default=_CONTEXT)
    export(**vars(parser.parse_args()))
