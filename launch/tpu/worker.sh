#!/usr/bin/env bash
# Runs on each TPU worker, from the unpacked bundle: install, start, status or logs [LINES].
set -euo pipefail
job=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
bundle=$job/bundle
export DISTMETA_VENV=$job/venv

alive() {
  [[ -f $job/pid ]] && ! flock --nonblock "$job/running" true
}

case $1 in
  install)
    if ! python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
      # The TPU images come with Python 3.10.
      python3 -m pip install --quiet --upgrade --target "$job/uv" uv
      "$job/uv/bin/uv" python install 3.11
      PYTHON=$("$job/uv/bin/uv" python find 3.11)
      export PYTHON
    fi
    "$bundle/distmeta/tools/setup.sh" tpu
    ;;
  start)
    # Only this job's own processes are ended, in case an attempt left some behind.
    if alive; then kill -KILL -- "-$(<"$job/pid")" || true; fi
    # The job inherits this lock, so it is held for exactly as long as the job lives.
    exec 9>"$job/running"
    flock --timeout 30 9
    rm -f "$job/exit"
    setsid nohup bash "${BASH_SOURCE[0]}" supervise </dev/null >>"$job/log" 2>&1 &
    echo $! >"$job/pid"
    ;;
  supervise)
    trap : TERM # Outlive a preemption notice, to record how the job answered it.
    mapfile -d '' arguments <"$bundle/arguments"
    cd "$bundle/work"
    status=0
    "$DISTMETA_VENV/bin/python" -m distmeta train "${arguments[@]}" || status=$?
    echo "$status" >"$job/exit"
    ;;
  status)
    if alive; then
      echo "distmeta-worker running"
    elif [[ -s $job/exit ]]; then
      echo "distmeta-worker $(<"$job/exit")"
    else
      echo "distmeta-worker absent"
    fi
    ;;
  logs)
    tail -n "$2" "$job/log" | sed "s/^/[$HOSTNAME] /"
    ;;
esac
