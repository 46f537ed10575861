# Builds wheels that hold every kernel for every card. This workflow has never been run.
name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

env:
  CUDA_COMPUTE_CAPS: all
  CMAKE_GENERATOR: Ninja
  SKBUILD_CMAKE_DEFINE: HALO_REQUIRE_MODULE=ON
  # The compiler is installed anew for each run, so its date says nothing.
  CCACHE_COMPILERCHECK: content

jobs:
  linux:
    runs-on: ubuntu-24.04
    container: quay.io/pypa/manylinux_2_28_x86_64
    env:
      CUDA_HOME: /usr/local/cuda-13.0
      CCACHE_DIR: /tmp/ccache
    steps:
      - uses: actions/checkout@v4
      - name: Install nvcc and ccache
        run: |
          dnf install -y dnf-plugins-core epel-release
          dnf config-manager --add-repo \
            https://developer.download.nvidia.com/compute/cuda/repos/rhel8/x86_64/cuda-rhel8.repo
          dnf install -y ccache cuda-nvcc-13-0 cuda-cudart-devel-13-0
      - uses: actions/cache@v4
        with:
          path: /tmp/ccache
          key: ccache-linux-${{ github.sha }}
          restore-keys: ccache-linux-
      # The 3.12 wheel serves every later Python too. The three share one set of kernel objects.
      - name: Build
        run: |
          ccache --zero-stats
          for python in cp310 cp311 cp312; do
            "/opt/python/$python-$python/bin/python" -m pip wheel --verbose --wheel-dir unrepaired .
          done
          for wheel in unrepaired/*.whl; do
            auditwheel repair --wheel-dir dist "$wheel"
          done
      - name: Show the inventory and cache statistics
        run: |
          /opt/python/cp312-cp312/bin/python scripts/build_inventory.py
          ccache --show-stats
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-linux
          path: dist/*.whl
          if-no-files-found: error

  windows:
    runs-on: windows-2022
    strategy:
      fail-fast: false
      matrix:
        python: ["3.10", "3.11", "3.12"]
    env:
      CCACHE_DIR: C:\ccache
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: Jimver/cuda-toolkit@v0.2.29
        with:
          cuda: 13.0.0
          method: network
          sub-packages: '["nvcc", "cudart", "crt", "nvvm", "thrust"]'
          log-file-suffix: ${{ matrix.python }}.txt
      - uses: ilammy/msvc-dev-cmd@v1
      - name: Install ccache
        run: choco install ccache --yes
      - uses: actions/cache@v4
        with:
          path: C:\ccache
          key: ccache-windows-${{ matrix.python }}-${{ github.sha }}
          restore-keys: |
            ccache-windows-${{ matrix.python }}-
            ccache-windows-
      - name: Build
        env:
          CXX: cl # The runner has MinGW on its path too.
        run: |
          ccache --zero-stats
          python -m pip wheel --verbose --wheel-dir dist .
      - name: Show the inventory and cache statistics
        run: |
          python scripts/build_inventory.py
          ccache --show-stats
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-windows-${{ matrix.python }}
          path: dist/*.whl
          if-no-files-found: error
