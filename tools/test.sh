#!/usr/bin/env bash
# Sets up the environment, then runs the linters, mypy and pytest. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
tools/setup.sh dev
PATH=${DISTMETA_VENV:-$PWD/.venv}/bin:$PATH

ruff check
ruff format --check
shellcheck .ci/run launch/*.sh launch/tpu/*.sh tools/*.sh
lint-imports --no-cache --no-logo
mypy
pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal "$@"
