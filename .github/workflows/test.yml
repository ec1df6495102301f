name: Test

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:
    inputs:
      target:
        description: The Makefile's target that runs the tests.
        type: string
        default: test
      timeout-minutes:
        type: number
        default: 60

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    # A push or a pull request has no inputs, and so none of their defaults.
    timeout-minutes: ${{ inputs.timeout-minutes || 60 }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
          # A test checks out the last release from the history.
          fetch-depth: 0
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Make room for torch and its CUDA libraries
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      # The real-node tests run kubelets in a user namespace. That takes newuidmap, a range of subordinate ids, and
      # leave from AppArmor, which on Ubuntu 24.04 denies such a namespace its capabilities.
      - name: Allow the jail
        run: |
          sudo apt-get update
          sudo apt-get install --yes uidmap
          grep --quiet "^$USER:" /etc/subuid ||
            sudo usermod --add-subuids 1000000-1065535 --add-subgids 1000000-1065535 "$USER"
          sudo sysctl --write kernel.apparmor_restrict_unprivileged_userns=0
      # The NFS tests unpack User-Mode Linux from apt's sources. Ubuntu has no such package, so Debian's is offered
      # from a folder. It depends only on the C library.
      - name: Offer Debian's User-Mode Linux to apt
        if: inputs.target == 'test-all'
        run: |
          sudo mkdir --parents /opt/debian-packages
          docker run --rm --volume /opt/debian-packages:/packages --workdir /packages debian:12 sh -ec '
            apt-get update
            apt-get install --yes apt-utils
            apt-get download user-mode-linux
            apt-ftparchive packages . > Packages'
          echo "deb [trusted=yes] copy:/opt/debian-packages ./" | sudo tee /etc/apt/sources.list.d/debian-packages.list
      - run: .ci/run "$TARGET"
        env:
          TARGET: ${{ inputs.target || 'test' }}
          REQUIRE_GIT_HISTORY: "1"
