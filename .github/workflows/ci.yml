name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    # The page's tests install Debian's Chromium and Firefox. Ubuntu has them only as snaps.
    container: python:3.11-bookworm
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: apt-get update -qq && apt-get install -qq --yes npm
      # One test installs from the checkout, which belongs to another user than the container's.
      - run: git config --global --add safe.directory '*'
      - run: .ci/run
