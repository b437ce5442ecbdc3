name: Core tests on each system

on: [push, pull_request]

permissions:
  contents: read

jobs:
  core:
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-latest, ubuntu-24.04-arm, macos-latest, windows-latest]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 45
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - name: Let the tests mount file systems of their own
        if: runner.os == 'Linux'
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: python -m pip install --editable ".[bfloat16,gym,report]" ale-py pytest pytest-timeout scipy
      - run: python -m pytest @tests/portable.txt
      - run: python examples/demo.py
