#!/usr/bin/env bash
# Installs distmeta with pinned versions into .venv, unless that is up to date.
# Usage: tools/setup.sh [EXTRA ...]    for example: tools/setup.sh dev cuda
# The Python is that of .python-version, which uv downloads if this machine lacks it. PYTHON names
# another, DISTMETA_VENV another place, and REQUIREMENTS a file of more packages.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$(realpath --canonicalize-missing --no-symlinks "${DISTMETA_VENV:-$root/.venv}")

extras=$(IFS=,; echo "$*")
stamp=$venv/.installed-$extras
inputs=("$root/pyproject.toml" "$root/constraints.txt" ${REQUIREMENTS:+"$REQUIREMENTS"})
wanted="$root $(cat "${inputs[@]}" | cksum)"
[[ -f $stamp && $(<"$stamp") == "$wanted" ]] && exit 0

echo "Installing distmeta into $venv" >&2
version=$(<"$root/.python-version")
if ! uv=$(PATH=$venv/bin:$PATH command -v uv); then
  scratch=$(mktemp --directory)
  trap 'rm -r "$scratch"' EXIT
  python3 -m pip install --quiet --disable-pip-version-check --target "$scratch" uv >&2
  uv=$scratch/bin/uv
fi
[[ -x $venv/bin/python ]] || "$uv" venv --quiet --python "${PYTHON:-$version}" "$venv"
if ! "$venv/bin/python" -c "import sys; sys.exit(sys.version_info < (${version/./, }))"; then
  echo "$venv has a Python before $version. Delete that folder, and run this again." >&2
  exit 2
fi
export UV_COMPILE_BYTECODE=${UV_COMPILE_BYTECODE:-1}
# Through standard input, as uv would split the file's path at a space.
"$uv" pip install --quiet --python "$venv/bin/python" --constraints - <"$root/constraints.txt" \
  --editable "$root${extras:+[$extras]}" pip uv ${REQUIREMENTS:+--requirements "$REQUIREMENTS"}
echo "$wanted" >"$stamp"
