name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    container:
      # Debian 12, which the tests are written for.
      image: python:3.11-bookworm
      # Tests wait for killed processes to go, so something must reap them.
      options: --init
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: scripts/test --all

  chart:
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: azure/setup-helm@v4
        with:
          version: v4.2.0
      - run: helm package charts/corral --destination dist
      - uses: actions/upload-artifact@v4
        with:
          name: chart
          path: dist/corral-*.tgz
          if-no-files-found: error

  image:
    strategy:
      matrix:
        include:
          - {arch: amd64, runner: ubuntu-24.04}
          - {arch: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: docker build --platform linux/${{ matrix.arch }} --tag localhost/corral:ci .
      - name: Run both commands
        run: |
          docker run --rm --read-only --volume "$PWD/examples:/examples:ro" localhost/corral:ci check -f /examples
          docker run --rm --read-only --entrypoint corral-operator localhost/corral:ci --help
      - run: docker save --output corral-${{ matrix.arch }}.tar localhost/corral:ci
      - uses: actions/upload-artifact@v4
        with:
          name: image-${{ matrix.arch }}
          path: corral-${{ matrix.arch }}.tar
          retention-days: 7
