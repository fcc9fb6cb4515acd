"""The program that does a batch's steps, one after another: a line of JSON in, a line of JSON out."""

import json
import os
import tempfile
import traceback
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ai_quant
from ai_quant.app.batch.job_file import CALL_KEYS
from ai_quant.base.children import Watchdog, can_fork, end_with_thread, parent_id
from ai_quant.base.code_version import code_version
from ai_quant.base.scratch import scratch_folder
from ai_quant.errors import AiQuantError, ResourceError, ScratchError, one_line

_SUMMARY_KEYS = ("float_bytes", "quantized_bytes", "size_ratio", "snr_db", "check", "verdict")


def main() -> None:
    if can_fork():
        end_with_thread(parent_id())
    else:
        Watchdog()
    requests = os.fdopen(os.dup(0))
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # native code prints too
    warnings.simplefilter("ignore", ai_quant.QuantizationWarning)
    for line in requests:
        print(json.dumps(perform(json.loads(line))), file=replies, flush=True)


def perform(request: Mapping[str, Any]) -> dict[str, Any]:
    """Do one step, and return the name, digest and summary of the file that it made, or else its error."""
    from ai_quant.app.batch.manifest import file_digest

    if request["version"] != code_version():
        versions = f"a worker has ai_quant's code {code_version()}, and the batch {request['version']}"
        return {"error": f"{versions}; install the same code for both, and start them again"}
    if not (os.path.isdir(request["scratch"]) and os.path.isdir(request["cwd"])):
        return {"error": f"a worker cannot see {request['scratch']}; mount the files at the same paths on all of them"}
    arguments = request["arguments"]
    os.chdir(request["cwd"])
    os.environ.update(request["variables"])
    tempfile.tempdir = request["scratch"]  # where the next run clears up after a kill
    # A cluster may run one step twice at once.
    made = Path(request["scratch"], os.urandom(8).hex() + request["suffix"])
    try:
        summary = _STEPS[request["kind"]](arguments, made)
        return {"made": made.name, "digest": file_digest(made), "summary": summary}
    except ScratchError:
        output_folder = Path(request["scratch"]).parents[1]
        message = f"{output_folder}: its disk has no room for temporary files; free some space, and run the batch again"
    except ResourceError as error:
        return {"error": _titled(str(error), arguments), "died": True}  # other jobs may have taken the memory
    except AiQuantError as error:
        message = str(error)
    except (MemoryError, OSError) as error:
        message = f"{str(error) or 'out of memory'}; free memory or disk space, and run the batch again"
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{Path(place.filename).name}, line {place.lineno}"
        message = f"a fault in ai_quant ({type(error).__name__} in {where}: {one_line(error)}); report it"
    return {"error": _titled(message, arguments)}


def _titled(message: str, arguments: Mapping[str, Any]) -> str:
    """Return the message with the user's Keras file, SavedModel or checkpoint named in place of its conversion."""
    return message.replace(arguments["model"], arguments["title"])


def _convert(arguments: Mapping[str, Any], made: Path) -> dict[str, Any]:
    from ai_quant.litert.model import checkpoint, foreign

    if checkpoint.is_checkpoint(arguments["model"]):
        with scratch_folder(made.parent) as folder:
            exported, messages = checkpoint.export(arguments["model"], folder)
            exported.replace(made)
        return {"warnings": list(messages)}
    made.write_bytes(foreign.convert(arguments["model"]))
    return {}


def _calibrate(arguments: Mapping[str, Any], made: Path) -> dict[str, Any]:
    settings = {key: value for key, value in arguments["keywords"].items() if key not in CALL_KEYS}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ai_quant.QuantizationWarning)
        ai_quant.calibrate(arguments["model"], _opened(arguments["data"]), arguments["recipe"], **settings).save(made)
    messages = (str(warning.message) for warning in caught if warning.category is ai_quant.QuantizationWarning)
    return {"warnings": [_titled(message, arguments) for message in messages]}


def _quantize(arguments: Mapping[str, Any], made: Path) -> dict[str, Any]:
    # The check, and some recipes, use the samples beyond their statistics.
    data = _opened(arguments["data"])
    stats = _opened(arguments["stats"])
    result = ai_quant.quantize(
        arguments["model"], arguments["recipe"], data, stats=stats, output=made, **arguments["keywords"]
    )
    values = result.report.to_json() if result.report else {}
    summary = {key: values.get(key) for key in _SUMMARY_KEYS}
    summary["warnings"] = [_titled(warning, arguments) for warning in result.warnings]
    return summary


def _opened(files: Mapping[str, Any] | None) -> Any:
    """Return a job's `data` or `stats` as `quantize` takes them."""
    if not files:
        return None
    if "each" in files:
        return {name: _opened(part) for name, part in files["each"].items() if part}
    path = Path(files["path"])
    options = {key: value for key, value in files.items() if key != "path"}
    if not options:
        return path
    from ai_quant.data.sources.choice import source_of

    return source_of(path, options) or path


_STEPS = {"convert": _convert, "calibrate": _calibrate, "quantize": _quantize}


if __name__ == "__main__":
    main()
