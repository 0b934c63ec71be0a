name: Tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

defaults:
  run:
    shell: bash

env:
  PIP_NO_CACHE_DIR: "1" # runners have too little disk space to also cache PyTorch

jobs:
  suite:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      - name: Install
        run: python -m pip install -e ".[$(sed -n 's/^EXTRAS := //p' Makefile)]"
      - name: Train, export and predict with the system's default text encoding
        run: |
          visionkit train digits --out runs/digits
          visionkit export runs/digits --out runs/digits.onnx
          visionkit predict runs/digits.onnx docs/report.png
      - name: Disable MPS, which macOS runners report but cannot use, to avoid a warning in every test
        if: runner.os == 'macOS'
        run: |
          module=$(python -c 'import torch; print(torch.backends.mps.__file__)')
          echo 'is_available = lambda: False' >> "$module"
      - name: Test
        run: python -m pytest -n 2 --dist worksteal
        env:
          PYTHONUTF8: "1" # for files that the tests open; the library always passes `encoding`

  make:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      - run: make lint test-plugin test-light docs
