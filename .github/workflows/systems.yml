name: Tests and wheels

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        # LiteRT has wheels for macOS on Apple silicon only.
        system: [ubuntu-latest, ubuntu-24.04-arm, macos-latest, windows-latest]
        versions:
          - { python: "3.10", constraints: "-c third_party/oldest.txt" }
          - { python: "3.14", constraints: "" }
    runs-on: ${{ matrix.system }}
    timeout-minutes: 40
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.versions.python }}
      - run: python -m pip install -e ".[dev]" ${{ matrix.versions.constraints }}
      - run: ai-quant demo
      - name: The tests of files, processes and batches
        run: python -m pytest -q -n auto @.ci/portable.txt tests/app/batch
      - name: The rest, where a C compiler and symbolic links can be counted on
        if: runner.os == 'Linux'
        run: python -m pytest -q -n auto

  wheels:
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-latest, ubuntu-24.04-arm, macos-latest, windows-latest]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install "cibuildwheel>=3,<4"
      - run: python -m cibuildwheel --output-dir wheels
        env:
          # The wheel for 3.11 uses the stable ABI, and serves all later versions.
          CIBW_BUILD: cp310-* cp311-*
          CIBW_SKIP: "*-musllinux_*"
          CIBW_ARCHS: auto64
          # The C kernel is optional, so a build that lost it would otherwise pass.
          CIBW_TEST_COMMAND: python -c "import ai_quant.numerics._kernels" && ai-quant demo
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.system }}
          path: wheels/*.whl
