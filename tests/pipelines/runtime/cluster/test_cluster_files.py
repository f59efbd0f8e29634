"""`ray_cluster.yaml` and `ray_job.yaml` against their schemas, and the sbatch template on a real SLURM."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import yaml
from clusters import JOIN
from making import ROOT
from servers import can_unshare, ray_environment

from pipelines.runtime.cluster.capacity import Capacity, NodeGroup, launcher_groups
from pipelines.runtime.cluster.placement import Placement, place
from pipelines.runtime.config.loading import load_recipe
from pipelines.runtime.config.recipe import RaySettings

NAMESPACES = ["--net", "--pid", "--fork", "--kill-child", "--mount-proc"]


@pytest.fixture
def config():
    return yaml.safe_load((ROOT / "ray_cluster.yaml").read_text())


def test_the_cluster_file_passes_rays_schema(config):
    from ray.autoscaler._private.util import prepare_config, validate_config

    validate_config(prepare_config(config))
    with pytest.raises(Exception, match="max_worker"):
        validate_config(config | {"max_worker": 4})


def test_the_cluster_file_opens_no_port_to_the_world(config):
    # Ray opens SSH to every address for a node type that names no security group.
    for kind in config["available_node_types"].values():
        node = kind["node_config"]
        assert node.get("SecurityGroupIds") or all(interface["Groups"] for interface in node["NetworkInterfaces"])
    assert "0.0.0.0" not in json.dumps(config) and config.get("auth_mode", "token") == "token"


def test_the_gpu_nodes_are_valid_requests_to_ec2_for_one_subnet_with_efa(config):
    import botocore.session
    from botocore.validate import validate_parameters
    from ray.autoscaler._private.aws.config import _configure_from_network_interfaces

    request = botocore.session.Session().get_service_model("ec2").operation_model("RunInstances").input_shape
    for name in ("gpu_spot", "gpu_on_demand"):
        node = config["available_node_types"][name]["node_config"]
        validate_parameters(node | {"MinCount": 1, "MaxCount": 1}, request)
        assert node["Placement"]["GroupName"]
        assert {card["InterfaceType"] for card in node["NetworkInterfaces"]} == {"efa"}
    kinds = _configure_from_network_interfaces(config)["available_node_types"].values()
    assert len({subnet for kind in kinds for subnet in kind["node_config"]["SubnetIds"]}) == 1


def test_the_ray_job_has_valid_pods_and_room_for_its_command():
    import kubernetes_validate
    from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr

    job = yaml.safe_load((ROOT / "ray_job.yaml").read_text())["spec"]
    cluster = job["rayClusterSpec"]
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "ray"}} | group["template"]
        kubernetes_validate.validate(pod, "1.33", strict=True)
    with pytest.raises(kubernetes_validate.ValidationError, match="volume"):
        kubernetes_validate.validate(pod | {"spec": pod["spec"] | {"volume": []}}, "1.33", strict=True)

    # Ray's own reader of KubeRay's resources checks what it finds against the autoscaler's schema.
    read = _derive_autoscaling_config_from_ray_cr({"metadata": {"name": "a", "namespace": "b"}, "spec": cluster})
    _, _, name, *overrides = job["entrypoint"].split()
    recipe = load_recipe(name, overrides)
    nodes = launcher_groups(read)
    assert nodes == [NodeGroup(0, 0, 1), NodeGroup(88, 8, 2)]
    assert place(recipe.ray, recipe.train.batch_size, Capacity(nodes, nodes)) == Placement(16, 11, gpu=True)
    assert f"\nray=={cluster['rayVersion']}\n" in (ROOT / "constraints.txt").read_text()


def test_a_run_on_the_bare_head_plans_for_a_gpu_node(config):
    capacity = Capacity([NodeGroup(8, 0, 1)], launcher_groups(config))
    assert place(RaySettings(), 1024, capacity) == Placement(8, 12, gpu=True)
    assert place(RaySettings(workers=32), 1024, capacity).workers == 32
    with pytest.raises(ValueError, match="at most 32"):
        place(RaySettings(workers=33), 1024, capacity)


@pytest.mark.slow
@pytest.mark.faults
def test_slurm_trains_on_two_nodes_and_requeues_on_the_wall_time_signal(tmp_path):
    if not shutil.which("slurmctld") or os.geteuid() or not can_unshare(*NAMESPACES):
        pytest.skip("needs SLURM, and root for its namespaces")
    (ray := tmp_path / "bin/ray").parent.mkdir()
    ray.write_text(f"#!{sys.executable}{JOIN}")
    ray.chmod(0o755)
    environment = ray_environment(tmp_path / "home")
    environment["PATH"] = f"{ray.parent}:{environment['PATH']}"
    command = ["unshare", *NAMESPACES, "bash", ROOT / "tests/support/slurm.sh", ROOT]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=1200)
    log = "".join(file.read_text() for file in tmp_path.glob("slurm-*.out"))
    assert done.returncode == 0, done.stdout + done.stderr + log

    assert log.count("on 2 workers with 1 CPU core each") == 2
    assert "Saving a checkpoint first" in log and "requeueing job 1" in log and "Continuing from step" in log
    for restart in ("0", "1"):  # these nodes share one folder of logs, and the first to end takes it away
        assert list((tmp_path / "slurm-1-logs" / restart).glob("*/train/*worker*.log"))
    assert json.loads((tmp_path / "runs/run/result.json").read_text())["steps"] == 89
    assert (
        json.loads((tmp_path / "runs/run/run.json").read_text())["tracked"] and (tmp_path / "runs/mlflow.db").is_file()
    )
