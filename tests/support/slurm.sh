#!/usr/bin/env bash
# Run in namespaces of its own: starts a SLURM of two one-core nodes, and takes one job through its wall-time signal.
set -euo pipefail
root=$1
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # with only 127.0.0.1, glibc tells SLURM that there is no IPv4
export SLURM_CONF=$PWD/slurm.conf PACE=$PWD/pace PYTHONPATH=$root/tests/support${PYTHONPATH:+:$PYTHONPATH}
mkdir state one two
cat >slurm.conf <<END
ClusterName=test
SlurmctldHost=$(hostname -s)(127.0.0.1)
AuthType=auth/none
CredType=cred/none
SlurmUser=root
MpiDefault=none
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
CommunicationParameters=NoAddrCache
StateSaveLocation=$PWD/state
SlurmdSpoolDir=$PWD/%n
SlurmctldPidFile=$PWD/slurmctld.pid
SlurmdPidFile=$PWD/%n.pid
NodeName=one NodeHostname=$(hostname -s) NodeAddr=127.0.0.1 Port=17001 CPUs=1 RealMemory=8000
NodeName=two NodeHostname=$(hostname -s) NodeAddr=127.0.0.1 Port=17002 CPUs=1 RealMemory=8000
PartitionName=all Nodes=one,two Default=YES
END
slurmctld -D 2>slurmctld.log &
slurmd -D -N one 2>one.log &
slurmd -D -N two 2>two.log &

await() { for _ in $(seq 500); do eval "$1" && return; sleep 1; done; echo "timed out: $1"; tail ./*.log; return 1; }
state() { squeue --noheader --states=all --job=1 --format=%T; }
await '[[ $(sinfo --noheader --states=idle --format=%D) == 2 ]]'

# Someone else's Ray, on the default ports
neighbour=$(mktemp -d)
trap 'rm -rf "$neighbour"' EXIT
RAY_TMPDIR=$neighbour ray start --head --block --num-cpus=0 --include-dashboard=false --object-store-memory=100000000 \
  >neighbour.log 2>&1 &
await 'grep -q "Ray runtime started" neighbour.log'

touch pace
grep -v gpus-per-node "$root/slurm/couplformer.sbatch" >job.sbatch
sbatch --cpus-per-task=1 --mem=4G job.sbatch train name=run data.image_size=8 model.dim=16 model.depths=1 \
  model.attention=paced:Paced train.batch_size=16 train.epochs=1 train.log_every=1
await '[[ -n $(ls runs/run/journal 2>/dev/null) || $(state) == FAILED ]]'
scancel --batch --signal=USR1 1
await '[[ $(state) == PENDING || $(state) == FAILED ]]'
rm pace
scontrol update job=1 StartTime=now
await '[[ $(state) == COMPLETED || $(state) == FAILED ]]'
[[ $(state) == COMPLETED ]]

# Only the neighbour's Ray is left.
await '[[ $(grep -lx raylet /proc/[0-9]*/comm | wc -l) == 1 ]]'
ray health-check --address=127.0.0.1:6379
