name: Libraries

# These libraries are too heavy for every pull request, and their dependencies change without a commit here.
on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  tox:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        environment:
          [rsl-rl2, rsl-rl3, rsl-rl4, rsl-rl5, rsl-rl6, lerobot, lightning, openpi, vla-eval, metaworld, fetch, robosuite,
           libero, aloha, mjlab, playground, trackers]
        include:
          - environment: lerobot-current
            python: "3.12"
          - environment: isaac-lab
            python: "3.12"
    container:
      image: python:${{ matrix.python || '3.11' }}-bookworm
      options: --init --shm-size=2g
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: apt-get update -qq && apt-get install -y -qq libosmesa6 libgl1
      - run: pip install tox
      - run: tox -e ${{ matrix.environment }}
