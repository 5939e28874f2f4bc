#!/usr/bin/env bash
# Sets up the environment, then runs the linters, mypy and the quick tests.
# With --all, it adds the slow tests and a lane with XLA's optimisations on. The rest goes to pytest.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
tools/setup.sh dev
PATH=${DISTMETA_VENV:-$PWD/.venv}/bin:$PATH

ruff check
ruff format --check
shellcheck .ci/run launch/*.sh tools/*.sh
lint-imports --no-cache --no-logo
mypy

run_tests() {
  pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal "$@"
}

if [[ ${1:-} != --all ]]; then
  run_tests -m "not slow" "$@"
  exit
fi
shift
run_tests "$@"
# Status 5 means that the arguments picked no test of this lane.
JAX_DISABLE_MOST_OPTIMIZATIONS=0 run_tests -m optimised "$@" || [[ $? == 5 && $# -gt 0 ]]
