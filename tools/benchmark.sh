#!/usr/bin/env bash
# Installs the peers into an environment of their own, then times them beside distmeta.
# Arguments go to the benchmark; try --help. On a GPU, set EXTRAS=cuda.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
export DISTMETA_VENV=${DISTMETA_VENV:-$PWD/.venv-benchmark}
tools/setup.sh ${EXTRAS:+"$EXTRAS"}
"$DISTMETA_VENV/bin/pip" install --quiet --disable-pip-version-check \
  --requirement tools/benchmark/requirements.txt >&2
exec "$DISTMETA_VENV/bin/python" -m tools.benchmark "$@"
