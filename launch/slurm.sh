#!/usr/bin/env bash
# Runs `distmeta train` on GPU nodes, one process for each GPU, and requeues it when it is stopped.
# Usage, from the checkout, after `tools/setup.sh cuda`:
#   sbatch [SBATCH OPTION ...] launch/slurm.sh [--chip-hours N] RECIPE --workdir DIR [OPTION ...]
# N limits the GPU-hours over all requeues. It is 100 by default, and may be inf.
# Keep --ntasks-per-node equal to the GPUs of a node. Do not add --gpus-per-task: JAX picks each
# process's GPU by its local rank, so every process must see them all.
#SBATCH --job-name=distmeta
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gres=gpu:8
#SBATCH --cpus-per-task=4
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

fail() {
  echo "slurm.sh: $2" >&2
  exit "$1"
}

python=${DISTMETA_VENV:-$SLURM_SUBMIT_DIR/.venv}/bin/python
[[ -x $python ]] || fail 2 "$python is missing. Run tools/setup.sh cuda, and submit from the checkout."

limit=100
job=()
while (($#)); do
  case $1 in
    --chip-hours) limit=${2:-} && shift ;;
    --chip-hours=*) limit=${1#*=} ;;
    *) job+=("$1") ;;
  esac
  shift
done
[[ $limit == inf ]] && limit=1000000000
[[ $limit =~ ^[0-9]*\.?[0-9]+$ ]] || fail 2 "--chip-hours must be a number or inf, but is '$limit'."
chips=$((${SLURM_GPUS_ON_NODE:-0} * ${SLURM_JOB_NUM_NODES:-1}))
((chips)) || chips=$SLURM_NTASKS
allowed=$(awk "BEGIN { printf \"%.0f\", $limit * 3600 / $chips }") # Seconds.
least=600 # The warning takes up to six minutes of them.
((allowed >= least)) || fail 2 "$limit chip-hours are under $least s of $chips GPUs. Raise --chip-hours."

# The seconds of earlier attempts. It is written as the job runs, as one may end with no notice.
ledger=slurm-$SLURM_JOB_ID.seconds
earlier=0
[[ ${SLURM_RESTART_COUNT:-0} -gt 0 && -s $ledger ]] && earlier=$(<"$ledger")
record() {
  echo $((earlier + SECONDS)) >"$ledger.new" && mv "$ledger.new" "$ledger"
}
check_limit() {
  ((allowed - earlier - SECONDS >= $1)) ||
    fail 1 "The limit of $limit chip-hours is reached. Submit the job again to resume, with as many again."
}
record || fail 2 "Cannot write $PWD/$ledger, which counts the chip-hours."
check_limit $((least - 60))

# SLURM itself holds the job to the limit, and sends the usual warning before it.
minutes=$(((allowed - earlier) / 60))
shown=$(SLURM_TIME_FORMAT=%s scontrol show job "$SLURM_JOB_ID") || fail 1 "Cannot read the time limit."
end=$(grep --only-matching --perl-regexp '\sEndTime=\K\d+' <<<"$shown") # None if unlimited.
if ((minutes < 365 * 24 * 60)) && [[ -z $end || $((end - $(date +%s))) -gt $((60 * minutes)) ]]; then
  scontrol update JobId="$SLURM_JOB_ID" TimeLimit="$minutes" || fail 1 "Cannot set the time limit."
fi
while sleep 30; do record; done >/dev/null 2>&1 &
recorder=$!

# The warning before the time limit reaches only the ranks. This shell is signalled when SLURM
# itself ends the job, and then SLURM decides: it requeues a preempted job, not a cancelled one.
# Bash runs the trap once srun has returned, which leaves the ranks time to save.
ended_by_slurm=
trap 'ended_by_slurm=1' TERM

# Killing on a bad exit would turn the ranks' status 42 into 137. They end one another anyway.
# Some versions of srun do not inherit the cores.
srun --kill-on-bad-exit=0 --wait=120 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
  "$python" -m distmeta train "${job[@]}"
status=$?
kill "$recorder" 2>/dev/null
record

if [[ $status -eq 42 && -z $ended_by_slurm ]]; then
  check_limit $least
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
