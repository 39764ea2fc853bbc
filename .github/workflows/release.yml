name: Release

# Only a tag makes a release. The other events build the archives and try them.
on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
    paths: [.github/workflows/release.yml, "release/**", Cargo.lock]
  workflow_dispatch:

permissions: {}

env:
  # The `rust-version` of Cargo.toml, which is the one that is tested.
  RUSTUP_TOOLCHAIN: "1.95"
  CARGO_TERM_COLOR: always

defaults:
  run:
    shell: bash

jobs:
  archive:
    name: ${{ matrix.target }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    permissions:
      contents: read
    strategy:
      fail-fast: false
      matrix:
        include:
          - { target: x86_64-unknown-linux-gnu, runner: ubuntu-24.04 }
          - { target: aarch64-unknown-linux-gnu, runner: ubuntu-24.04-arm }
          - { target: x86_64-pc-windows-msvc, runner: windows-2025 }
          - { target: aarch64-apple-darwin, runner: macos-15 }
          - { target: x86_64-apple-darwin, runner: macos-15-intel }
    env:
      TARGET: ${{ matrix.target }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --target "$TARGET" --no-self-update
      - name: Check that the tag is the crates' version
        if: github.ref_type == 'tag'
        run: |
          id=$(cargo pkgid --locked --package onecopy-cli)
          [ "$GITHUB_REF_NAME" = "v${id##*@}" ] || { echo "::error::The tag must be v${id##*@}"; exit 1; }
      - name: Install cargo-zigbuild and Zig
        if: runner.os == 'Linux'
        run: |
          python3 -m venv "$RUNNER_TEMP/zig"
          "$RUNNER_TEMP/zig/bin/pip" install -r release/requirements.txt
          echo "$RUNNER_TEMP/zig/bin" >>"$GITHUB_PATH"
      - run: release/build "$TARGET"
      - name: Unpack the archive, and run a model with random weights
        run: |
          mkdir unpacked
          cd unpacked
          if [ "$RUNNER_OS" = Windows ]; then 7z x ../target/archives/*.zip; else tar -xzf ../target/archives/*.tar.gz; fi
          cd onecopy-*
          ./onecopy bench --device cpu --shape 1b -p 16 -n 4 -r 1
      - name: Try HTTPS on old CPUs
        if: matrix.target == 'x86_64-unknown-linux-gnu'
        run: |
          sudo apt-get update -qq
          sudo apt-get install -y -qq --no-install-recommends qemu-user
          tests/old-cpus unpacked/onecopy-*/onecopy
      - uses: actions/upload-artifact@v6
        with:
          name: ${{ matrix.target }}
          path: target/archives/
          if-no-files-found: error

  # The only job that may write runs none of the repository's code.
  release:
    if: github.event_name == 'push' && github.ref_type == 'tag'
    needs: archive
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v6
        with:
          merge-multiple: true
      - run: sha256sum --check --strict ./*.sha256
      - name: Attach the archives to a draft release
        run: gh release create "$GITHUB_REF_NAME" ./onecopy-* --draft --verify-tag --title "onecopy ${GITHUB_REF_NAME#v}" --notes "CHANGELOG.md, in each archive, has the steps to upgrade."
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
