#!/usr/bin/env bash
# Installs distmeta with pinned versions into .venv, unless that is up to date.
# Usage: tools/setup.sh [EXTRA ...]    for example: tools/setup.sh dev cuda
# PYTHON names the interpreter to build on, and DISTMETA_VENV another place for the environment.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${DISTMETA_VENV:-$root/.venv}
python=${PYTHON:-python3}

extras=$(IFS=,; echo "$*")
stamp=$venv/.installed-$extras
wanted="$root $(cat "$root/pyproject.toml" "$root/constraints.txt" | cksum)"
[[ -f $stamp && $(<"$stamp") == "$wanted" ]] && exit 0

echo "Installing distmeta into $venv" >&2
if [[ ! -x $venv/bin/pip ]]; then
  if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "distmeta needs Python 3.11 or newer. Set PYTHON to such an interpreter." >&2
    exit 2
  fi
  "$python" -m venv "$venv"
fi
"$venv/bin/pip" install --quiet --disable-pip-version-check uv >&2
cd "$root"
"$venv/bin/uv" pip install --quiet --python "$venv/bin/python" --compile-bytecode \
  --constraints constraints.txt --editable ".${extras:+[$extras]}"
echo "$wanted" >"$stamp"
