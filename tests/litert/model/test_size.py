import io
import zipfile

import numpy as np
import pytest

from ai_quant.litert.model.builder import Builder
from ai_quant.litert.model.constants import InMemory, Mapped
from ai_quant.litert.model.reader import read_model
from ai_quant.litert.model.writer import MAX_INLINE_BYTES, model_bytes, size_of, write_model


def adding(constant):
    builder = Builder()
    total = builder.tensor("total", constant.shape)
    builder.add_op("ADD", [builder.input("x", constant.shape), builder.constant("c", constant)], [total])
    builder.end_subgraph({"total": total}, "main")
    return builder.graph()


@pytest.mark.parametrize("max_inline_bytes", [MAX_INLINE_BYTES, 0])
@pytest.mark.parametrize("compression", [None, zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_the_size_is_that_of_the_written_file(tmp_path, max_inline_bytes, compression):
    path = tmp_path / "model.tflite"
    path.write_bytes(model_bytes(adding(np.ones((3, 7), np.float32))))
    if compression is not None:
        with zipfile.ZipFile(path, "a", compression) as archive:
            archive.writestr("labels.txt", "cat\ndog\n" * 50)
    graph = read_model(path)
    assert (graph.archive is None) == (compression is None)
    file = io.BytesIO()
    write_model(graph, file, max_inline_bytes)
    assert size_of(graph, max_inline_bytes) == len(file.getvalue())


def test_the_size_is_known_without_reading_the_weights():
    ones = InMemory(np.ones((64, 64), np.float32))
    unreadable = Mapped(ones, "float32", "unreadable", lambda rows, first_row: pytest.fail("a weight was read"))
    assert size_of(adding(unreadable)) == len(model_bytes(adding(ones)))
