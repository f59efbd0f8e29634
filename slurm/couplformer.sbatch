#!/usr/bin/env bash
# Runs one command on a Ray cluster that lives and dies with the allocation. With the project's environment active:
#   sbatch slurm/couplformer.sbatch train cifar10 data.path=/shared/cifar10 storage=/shared/runs
# Edit the sizes below, or override them: sbatch --nodes=4 --partition=gpu slurm/couplformer.sbatch ...
#SBATCH --job-name=couplformer
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=64
#SBATCH --gpus-per-node=8
#SBATCH --mem=256G
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
(($#)) || { echo "usage: sbatch couplformer.sbatch train|sweep|workflow ..." >&2; exit 2; }
command -v couplformer >/dev/null || { echo "error: activate the project's environment before sbatch" >&2; exit 2; }

# A token, ports and a folder of its own keep this Ray apart from any other on the same nodes.
read -r token port client_port < <(python -c '
import secrets, socket
servers = [socket.create_server(("", 0)) for _ in range(2)]
print(secrets.token_hex(32), *(server.getsockname()[1] for server in servers))')
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN=$token RAY_USAGE_STATS_ENABLED=0 port client_port
export RAY_TMPDIR=/tmp/cf-$SLURM_JOB_ID-${SLURM_RESTART_COUNT:-0}  # short, since sockets' paths are limited
export RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S=0  # all nodes end together, so there is nowhere to move work to
export logs=${SLURM_SUBMIT_DIR:-$PWD}/slurm-$SLURM_JOB_ID-logs/${SLURM_RESTART_COUNT:-0}
unset RAY_ADDRESS
echo "Ray's logs, with each worker's output: $logs" >&2

keep_logs() {
  mkdir -p -m 700 "$logs/$SLURMD_NODENAME" && cp -ru "$RAY_TMPDIR/ray/session_latest/logs/." "$logs/$SLURMD_NODENAME"
}

start_node() {
  mkdir -p -m 700 "$RAY_TMPDIR"
  # When a node fails, SLURM kills the others outright. So the logs are copied every minute, and not only at the end.
  while sleep 60; do keep_logs 2>/dev/null; done &
  trap 'kill $! 2>/dev/null; keep_logs && rm -rf "$RAY_TMPDIR"' EXIT
  trap 'exit 0' TERM  # any other status would have the nodes killed that are still copying
  # Ray would count the whole machine. Batches never pass through its object store.
  local options=(--block --num-cpus="$SLURM_CPUS_PER_TASK" --num-gpus="${SLURM_GPUS_ON_NODE:-0}")
  options+=(--object-store-memory=500000000 --min-worker-port=0 --max-worker-port=0 --dashboard-agent-listen-port=0)
  if ((SLURM_NODEID == 0)); then
    options+=(--head --port="$port" --ray-client-server-port="$client_port" --include-dashboard=false)
  else
    until (: <>"/dev/tcp/$SLURM_LAUNCH_NODE_IPADDR/$port") 2>/dev/null; do sleep 1; done
    options+=(--address="$SLURM_LAUNCH_NODE_IPADDR:$port")
  fi
  ray start "${options[@]}" >/dev/null
}

# Ending this job step ends exactly our Ray. `ray stop` would end any other of this user's too.
srun --nodes="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" \
  --kill-on-bad-exit --quiet bash -c "$(declare -f keep_logs start_node); start_node" &
nodes=$!
trap 'scancel --quiet --signal=TERM "$SLURM_JOB_ID.0" || true; wait "$nodes" || true' EXIT

command="" out_of_time=""
trap 'out_of_time=1; [[ -z $command ]] || kill -TERM "$command"' USR1

until (: <>"/dev/tcp/127.0.0.1/$port") 2>/dev/null; do kill -0 "$nodes"; sleep 1; done
export RAY_ADDRESS=127.0.0.1:$port
timeout 300 python -c '
import os, time, ray
ray.init(logging_level="ERROR")
while sum(node["Alive"] for node in ray.nodes()) < int(os.environ["SLURM_JOB_NUM_NODES"]):
    time.sleep(1)' || { echo "error: not every node joined Ray within five minutes" >&2; exit 1; }

status=130
if [[ -z $out_of_time ]]; then
  couplformer "$@" &
  command=$!
  # A signal ends `wait` early, while the command is still saving its checkpoint.
  while kill -0 "$command" 2>/dev/null; do wait "$command" || true; done
  wait "$command" && status=0 || status=$?
fi
if [[ -n $out_of_time && $status == 130 ]]; then
  echo "The time limit is near; requeueing job $SLURM_JOB_ID" >&2
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
