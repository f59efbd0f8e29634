# An autoscaling cluster on AWS: a small head with the tracking server, and 8-GPU workers that come and go.
# Fill in every REPLACE_..., then run `ray up ray_cluster.yaml` in this folder. docs/guides/cluster.md has the steps.
cluster_name: couplformer
max_workers: 4
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-west-2
  availability_zone: us-west-2a  # one: EFA does not cross zones, and AWS charges for the traffic that does
  use_internal_ips: true  # AWS gives no public address to a machine with several interfaces
  cache_stopped_nodes: true  # `ray down` then stops the head and keeps its disk, where MLflow's database is

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # it drives and tracks; no worker can land on it
    node_config:
      InstanceType: m6i.2xlarge
      ImageId: &image REPLACE_AMI  # Ubuntu 24.04 with NVIDIA's driver 580 or newer, EFA and aws-ofi-nccl
      SubnetIds: [&subnet REPLACE_SUBNET]
      # Without a group of your own, Ray makes one that opens SSH to the world.
      SecurityGroupIds: &groups [REPLACE_SECURITY_GROUP]
      IamInstanceProfile: {Name: REPLACE_HEAD_PROFILE}
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 500, VolumeType: gp3, Encrypted: true}}
  gpu_spot:
    min_workers: 0
    max_workers: 4
    resources: &gpus {CPU: 96, GPU: 8}
    node_config:
      InstanceType: p4d.24xlarge
      InstanceMarketOptions: {MarketType: spot}
      ImageId: *image
      Placement: &placement {GroupName: REPLACE_PLACEMENT_GROUP}
      # One EFA interface for each of this instance type's network cards
      NetworkInterfaces: &interfaces
        - {NetworkCardIndex: 0, DeviceIndex: 0, InterfaceType: efa, SubnetId: *subnet, Groups: *groups}
        - {NetworkCardIndex: 1, DeviceIndex: 1, InterfaceType: efa, SubnetId: *subnet, Groups: *groups}
        - {NetworkCardIndex: 2, DeviceIndex: 1, InterfaceType: efa, SubnetId: *subnet, Groups: *groups}
        - {NetworkCardIndex: 3, DeviceIndex: 1, InterfaceType: efa, SubnetId: *subnet, Groups: *groups}
      IamInstanceProfile: &worker_profile {Name: REPLACE_WORKER_PROFILE}
      BlockDeviceMappings: *disk
  gpu_on_demand:
    min_workers: 0
    max_workers: 0  # raise this when spot capacity is scarce
    resources: *gpus
    node_config:
      InstanceType: p4d.24xlarge
      ImageId: *image
      Placement: *placement
      NetworkInterfaces: *interfaces
      IamInstanceProfile: *worker_profile
      BlockDeviceMappings: *disk

file_mounts:
  ~/project: .
rsync_exclude: ["**/.git", "**/.git/**"]
rsync_filter: [.gitignore]

setup_commands:
  # Triton compiles its launchers on first use, with a C compiler and Python's headers.
  - >-
    sudo apt-get -o DPkg::Lock::Timeout=300 update &&
    sudo apt-get -o DPkg::Lock::Timeout=300 install -y python3-venv python3-dev g++
  - python3 -m venv ~/venv && ~/venv/bin/pip install --constraint ~/project/constraints.txt --editable ~/project
  - |
    cat > ~/couplformer.env <<'END'
    export PATH=~/venv/bin:$PATH
    export COUPLFORMER_STORAGE=s3://REPLACE_BUCKET/runs
    export RAY_USAGE_STATS_ENABLED=0 MLFLOW_DISABLE_TELEMETRY=true
    END
    grep -q couplformer.env ~/.bashrc || echo '. ~/couplformer.env' >> ~/.bashrc
head_setup_commands:
  # So that a command typed on the head joins the cluster too, and does not train on the head's own cores
  - echo "export RAY_ADDRESS=auto MLFLOW_TRACKING_URI=http://$(hostname -I | cut -d' ' -f1):5000" >> ~/couplformer.env
worker_setup_commands:
  # The pinned PyTorch is built for CUDA 13. With an older driver the node would join, and offer GPUs that cannot run.
  - >-
    test "$(nvidia-smi --query-gpu=driver_version --format=csv,noheader | head -n 1 | cut -d. -f1)" -ge 580 ||
    { echo "This image lacks NVIDIA's driver 580 or newer" >&2; exit 1; }
  - /opt/amazon/efa/bin/fi_info -p efa >/dev/null || echo "EFA is not working, so NCCL will use TCP" >&2

head_start_ray_commands:
  # The server has no login, so it listens on the private address only. Jobs pass that address on to their workers.
  - >-
    sudo systemctl stop mlflow 2>/dev/null;
    sudo systemd-run --unit mlflow --collect --uid ubuntu --property Restart=always
    --setenv MLFLOW_DISABLE_TELEMETRY=true --setenv MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false
    ~/venv/bin/mlflow server --host "$(hostname -I | cut -d' ' -f1)" --port 5000 --workers 2
    --backend-store-uri "sqlite:///$HOME/mlflow.db" --artifacts-destination s3://REPLACE_BUCKET/mlartifacts
  - ray stop
  # `ray up` sets PYTHONWARNINGS=ignore, which the workers would inherit.
  - >-
    cd ~/project && ulimit -n 65536 && env -u RAY_ADDRESS -u PYTHONWARNINGS
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - cd ~/project && ulimit -n 65536 && env -u PYTHONWARNINGS ray start --address=$RAY_HEAD_IP:6379
