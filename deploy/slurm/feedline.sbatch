#!/bin/bash
# Runs a training command beside a dispatcher and a worker on every node, and exits with its code:
#
#     sbatch --nodes=4 deploy/slurm/feedline.sbatch srun python train.py
#
# The command finds the cluster in FEEDLINE_ADDRESS. Every node must see `feedline` and the key,
# as it does with a shared home folder.
#SBATCH --job-name=feedline
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
set -euo pipefail

START_SECONDS=300
STOP_SECONDS=15

fail() {
    echo "feedline.sbatch: $1" >&2
    exit 1
}

[ -n "${SLURM_JOB_ID:-}" ] || fail "This is a batch script. Submit it with sbatch."
[ $# -gt 0 ] || fail "Name a training command: sbatch feedline.sbatch srun python train.py"

address_file=$PWD/feedline-$SLURM_JOB_ID.address
dispatcher='' workers=''

# shellcheck disable=SC2317  # The trap calls it.
stop() {
    set +e
    rm -f "$address_file"
    if [ -n "$workers" ]; then
        # This reaches every step but not this script. A signal to srun would kill the workers.
        scancel --quiet --signal=TERM "$SLURM_JOB_ID"
        timeout $STOP_SECONDS tail --pid="$workers" --sleep-interval=0.1 --follow /dev/null
    fi
    kill "$dispatcher" 2>/dev/null
    wait "$dispatcher"
}

# await NAME PID CONDITION...: polls the condition for as long as the process lives.
await() {
    local name=$1 pid=$2
    shift 2
    until "$@"; do
        kill -0 "$pid" 2>/dev/null || fail "The $name did not start. The reason is above."
        [ $SECONDS -lt $START_SECONDS ] || fail "The $name did not start in $START_SECONDS s."
        sleep 0.1
    done
}

# shellcheck disable=SC2317  # `await` calls it.
all_joined() {
    feedline status "$FEEDLINE_ADDRESS" --wait-workers "$SLURM_JOB_NUM_NODES" --timeout 2 &>/dev/null
}

rm -f "$address_file" # A job that is requeued has the same id.
feedline dispatcher --host 0.0.0.0 --port 0 --address-file "$address_file" &
dispatcher=$!
trap stop EXIT
trap 'exit 143' TERM # Bash first lets the training end, so that it can save a checkpoint.
await dispatcher $dispatcher test -s "$address_file"
FEEDLINE_ADDRESS=$(<"$address_file")
export FEEDLINE_ADDRESS

# The workers share the job's CPUs with the training, and the loss of one does not end the others.
# FEEDLINE_HTTP_PORT is left to the dispatcher, which has a worker on its node.
# Workers go by name, because on that node the route to the dispatcher may be loopback.
# shellcheck disable=SC2016  # Each node has its own values.
env -u FEEDLINE_HTTP_PORT srun --job-name=feedline-workers --export=ALL \
    --nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 \
    --overlap --whole --cpu-bind=none --kill-on-bad-exit=0 --wait=0 \
    bash -c 'exec feedline worker --dispatcher "$FEEDLINE_ADDRESS" --host 0.0.0.0 \
        --advertise-host "$(uname -n)" --processes "${FEEDLINE_PROCESSES:-$SLURM_CPUS_ON_NODE}"' &
workers=$!
await workers $workers all_joined

"$@"
