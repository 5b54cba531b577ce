name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions: {}

jobs:
  check:
    name: Lint and test
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - name: Install a CPU build of torch, which the stand-in GPU needs
        run: |
          python3 -m venv .venv
          .venv/bin/pip install uv
          .venv/bin/uv pip install --python .venv --torch-backend cpu --constraint constraints.txt torch
      - run: bash .ci/run
