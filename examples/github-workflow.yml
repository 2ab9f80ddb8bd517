# Copy to .github/workflows/, beside a prewarm.yaml that lists your builds.
# requirements.txt must pin the same aotc and torch as production. For GPU targets it also needs a CUDA
# build of torch and the CUDA headers: the doctor step names whatever is missing.
name: prewarm

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

env:
  AOTC_CACHE_DIR: aotc-cache
  HF_TOKEN: ${{ secrets.HF_TOKEN }} # Only for gated or private models.

jobs:
  build:
    # Its glibc and libstdc++ must be no newer than production's.
    runs-on: ubuntu-22.04
    strategy:
      matrix:
        shard: [1, 2, 3] # No more shards than builds.
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install -r requirements.txt
      - run: aotc doctor --target x86-64-v3 --target sm_90
      - run: aotc build --recipe prewarm.yaml --shard ${{ matrix.shard }}/${{ strategy.job-total }}
      - run: aotc export -o shard-${{ matrix.shard }}.tar
      - uses: actions/upload-artifact@v4
        with:
          name: shard-${{ matrix.shard }}
          path: shard-${{ matrix.shard }}.tar

  merge:
    needs: build
    runs-on: ubuntu-22.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install -r requirements.txt
      - uses: actions/download-artifact@v4
        with:
          pattern: shard-*
          merge-multiple: true
      - run: aotc import shard-*.tar
      - name: Stop unless every build in the recipe would hit
        run: aotc explain --recipe prewarm.yaml
      - run: aotc export -o aotc-cache.tar
      - uses: actions/upload-artifact@v4
        with:
          name: aotc-cache
          path: aotc-cache.tar
