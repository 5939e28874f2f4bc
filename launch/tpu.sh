#!/usr/bin/env bash
# Sets up the environment, then runs, watches or deletes a job on Cloud TPU. Try --help.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
"$root/tools/setup.sh"
# -P keeps a `launch` module in the user's own folder from shadowing this one.
PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH} \
  exec "${DISTMETA_VENV:-$root/.venv}/bin/python" -P -m launch.tpu "$@"
