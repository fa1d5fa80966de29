name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  make:
    name: ${{ matrix.targets }} (Python ${{ matrix.python }})
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.11", targets: test demo }
          - { python: "3.11", targets: lint }
          - { python: "3.11", targets: sanitize fuzz }
          - { python: "3.11", targets: dist check-packages }
          - { python: "3.12", targets: dist check-packages }
          - { python: "3.13", targets: dist check-packages }
    env:
      # torch's CPU build. Its CUDA libraries would fill the runner's disk.
      PIP_FIND_LINKS: https://download.pytorch.org/whl/cpu/torch/
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
          cache: pip
          cache-dependency-path: requirements-*.txt
      - uses: actions/cache@v5
        with:
          path: ~/.cache/ccache
          key: ccache-${{ strategy.job-index }}-${{ github.sha }}
          restore-keys: ccache-${{ strategy.job-index }}-
      - name: Allow the tests their network namespaces, and ThreadSanitizer its address layout
        run: sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0 vm.mmap_rnd_bits=28
      - run: make ${{ matrix.targets }}
      - if: startsWith(matrix.targets, 'dist')
        uses: actions/upload-artifact@v6
        with:
          name: dist-python${{ matrix.python }}
          path: dist/
          if-no-files-found: error
