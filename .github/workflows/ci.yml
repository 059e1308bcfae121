name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    # Debian packages Chromium as a plain program, and Ubuntu only as a snap.
    container: python:3.14-trixie
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v6
      - run: git config --global --add safe.directory '*'
      - run: .ci/run
