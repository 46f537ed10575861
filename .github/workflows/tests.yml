# Runs the tests that need no GPU on Windows. This workflow has never been run.
name: Tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  windows:
    runs-on: windows-2022
    timeout-minutes: 90
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
          cache: pip
      # The stock templates are 440 MB of media that nothing here uses.
      - name: Install ComfyUI's test copy and its requirements
        run: |
          comfyui=$(python -I tests/support/halo_support/host.py | tr -d '\r')
          grep -v '^comfyui-workflow-templates' <"$comfyui/requirements.txt" >"$RUNNER_TEMP/wanted.txt"
          python -m pip install --requirement "$RUNNER_TEMP/wanted.txt" pytest scikit-image gguf==0.19.0
      - name: Test
        env:
          OMP_WAIT_POLICY: PASSIVE
        run: python -m pytest
