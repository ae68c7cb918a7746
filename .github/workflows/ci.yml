name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    container:
      # .ci/run installs Debian's packages.
      image: python:3.11-bookworm
      # Tests kill processes and wait for them to go, which takes an init. Ray and Chromium use shared memory.
      options: --init --shm-size=2g
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: .ci/run
