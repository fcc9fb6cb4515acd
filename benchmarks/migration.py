"""Count the tests of litert-quantizer's public API that ai_quant passes, and account for each that it fails.

    python -m benchmarks.migration

It fails if a failure is neither a matter of wording or private names, nor a row of the table in docs/migrating.md.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.environments import python_of
from benchmarks.outside import ABSENT, IS_PRESENT, PROJECT

WORDING = "the wording of an error"
PRIVATE = "private names and files"
# A pattern for a test's name followed by its error, and the first cell of the row that accounts for it.
CAUSES = (
    (r"does not match", WORDING),
    (r"has no attribute '_|'_NoResult' object|policies.dummy_config_policy.json: cannot be read", PRIVATE),
    (r"test_save_and_load_calibration_result_with_metadata.*0 != 123", PRIVATE),  # it assigns into `_metadata`
    (r"NothingToQuantizeError.*(divisor comes too near|kernel is wrong at this scale)", "an op that int8 would ruin"),
    (r"NothingToQuantizeError", "a recipe that changes nothing"),
    (r"test_reloaded_calibration_succeeds", "ranges"),
    (r"test_toy_gemma2_calibration|test_calibrate_reshape_with_empty_shape", "the tensors in the statistics"),
    (r"turn strict mode off", "`ParamsGenerator`"),
    (r"test_quantization_with_insufficient_calibration", "a signature without samples"),
    (r"test_calibrate_unsupported_mode", "`num_threads`, the `mode` of `calibrate`, `enable_progress_bar`"),
    (r"test_add_unsupported_quantization_config", "a rule for `CUSTOM_OP`"),
    (r"18 is not valid|explicit_dequantize must be|no_quantize_overwrite", "a config that no kernel takes"),
    (r"test_saved_legacy_recipe_lacks_block_size", "the built-in recipes"),
    (r"maximum_test.*Metric mse failed", "the scale of MAXIMUM and MINIMUM"),
    (r"(rotation_accuracy_and_size|test_embedding_lookup).* \d+ not less than \d+$", "the size of the file"),
)


def run_suite() -> dict[str, str | None]:
    """Return each test's error, or None if it passed."""
    locate = "import importlib.util as u; print(u.find_spec('litert_quantizer').submodule_search_locations[0])"
    package = subprocess.check_output([python_of("peer"), "-c", locate], text=True).strip()
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "results.json")
        subprocess.run([sys.executable, "-m", "benchmarks.tools.peer_suite", package, output], cwd=PROJECT, check=True)
        return json.loads(output.read_text())


def cause_of(failure: str, page: str) -> str | None:
    cause = next((cause for pattern, cause in CAUSES if re.search(pattern, failure)), None)
    return cause if cause in (WORDING, PRIVATE) or f"\n| {cause} |" in page else None


def main() -> int:
    if not IS_PRESENT:
        sys.exit(ABSENT)
    errors = run_suite()
    page = (PROJECT / "docs/migrating.md").read_text(encoding="utf-8")
    failures = [f"{test}: {error}" for test, error in errors.items() if error is not None]
    causes = {failure: cause_of(failure, page) for failure in failures}
    passed = len(errors) - len(failures)
    print(f"{passed} of {len(errors)} pass")
    for cause, count in Counter(filter(None, causes.values())).most_common():
        print(f"{count:4} fail for {cause}")
    unexplained = [failure for failure, cause in causes.items() if cause is None]
    for failure in unexplained:
        print(f"unexplained: {failure[:400]}")
    return int(not passed or bool(unexplained))


if __name__ == "__main__":
    sys.exit(main())
