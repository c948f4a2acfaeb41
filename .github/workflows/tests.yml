name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  tests:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-15, ubuntu-24.04] # macos-15 is Apple Silicon
        python: ["3.11", "3.14"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      # First, since it names any kernel that this runner's virtual GPU gets wrong.
      - run: scripts/run --dev mlx_kimi.doctor
      # The outside fixtures are not distributed. With CI set, the tests that read them would fail instead of skipping.
      - run: env -u CI .ci/run
        if: ${{ !cancelled() }}
