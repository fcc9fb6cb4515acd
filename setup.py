"""Builds the C kernel, and ships the top-level recipes/ folder in the package. The rest is in pyproject.toml."""

import sys

from setuptools import Extension, find_packages, setup

BUILTIN_RECIPES = "ai_quant.recipes.builtin"
DATA_SUFFIXES = ("css", "html", "json", "npz", "tflite", "typed")

HAS_STABLE_BUFFERS = sys.version_info >= (3, 11)  # one wheel then serves all later versions

KERNELS = Extension(
    "ai_quant.numerics._kernels",
    ["ai_quant/numerics/_kernels.c"],
    define_macros=[("Py_LIMITED_API", "0x030B0000")] if HAS_STABLE_BUFFERS else [],
    py_limited_api=HAS_STABLE_BUFFERS,
    # Without traps, a compiler may turn the clipping into vector instructions. No result changes.
    extra_compile_args=[] if sys.platform == "win32" else ["-O3", "-g0", "-fno-trapping-math", "-ffp-contract=off"],
    optional=True,  # NumPy serves where there is no compiler
)

setup(
    packages=[*find_packages(include=["ai_quant*"]), BUILTIN_RECIPES],
    package_dir={BUILTIN_RECIPES: "recipes"},
    package_data={"": [f"**/*.{suffix}" for suffix in DATA_SUFFIXES]},
    ext_modules=[KERNELS],
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if HAS_STABLE_BUFFERS else {},
)
