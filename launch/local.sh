#!/usr/bin/env bash
# Sets up the environment and runs `distmeta train` on this machine.
# Usage: launch/local.sh [--hosts N] [RECIPE ...] [OPTION ...]
# The recipe defaults to sinusoid_maml, and the run directory to runs/RECIPE.
# EXTRAS=cuda or EXTRAS=tpu installs the accelerator's libraries.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
"$root/tools/setup.sh" ${EXTRAS:+"$EXTRAS"}
exec "${DISTMETA_VENV:-$root/.venv}/bin/python" "$root/launch/local.py" "$@"
