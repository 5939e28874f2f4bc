#!/usr/bin/env bash
# Runs `distmeta train` on GPU nodes, one process for each GPU, and requeues it when it is stopped.
# Usage, from the checkout, after `tools/setup.sh cuda`:
#   sbatch [SBATCH OPTION ...] launch/slurm.sh RECIPE --workdir DIR [OPTION ...]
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

python=${DISTMETA_VENV:-$SLURM_SUBMIT_DIR/.venv}/bin/python
if [[ ! -x $python ]]; then
  echo "$python is missing. Run tools/setup.sh cuda, and submit from the checkout." >&2
  exit 2
fi

# The warning before the time limit reaches only the ranks. This shell is signalled when SLURM
# itself ends the job, and then SLURM decides: it requeues a preempted job, not a cancelled one.
# Bash runs the trap once srun has returned, which leaves the ranks time to save.
ended_by_slurm=
trap 'ended_by_slurm=1' TERM

# Killing on a bad exit would turn the ranks' status 42 into 137. They end one another anyway.
srun --kill-on-bad-exit=0 --wait=120 "$python" -m distmeta train "$@"
status=$?

if [[ $status -eq 42 && -z $ended_by_slurm ]]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
