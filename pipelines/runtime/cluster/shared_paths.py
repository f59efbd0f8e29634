"""Finding out, before anything starts, whether every node sees the storage and the data."""

import uuid

from data_prep.dataset import PreparedSet
from data_prep.errors import DataError
from data_prep.files import Location
from data_prep.manifest import MANIFEST
from pipelines.runtime.cluster import connection
from pipelines.runtime.cluster.environment import Portable
from pipelines.runtime.errors import UsageError, last_line

PATIENCE_SECONDS = 120


def check_storage(storage: Location) -> None:
    if not (nodes := _other_nodes()):
        return
    probe = storage / f".probe-{uuid.uuid4().hex}"
    probe.write(b"", durable=False)
    try:
        _check(nodes, probe, storage, "storage")
    finally:
        probe.remove()


def check_data(data: PreparedSet) -> None:
    if nodes := _other_nodes():
        for file in (data.folder / MANIFEST, data.split("all").shards[0].location):
            _check(nodes, file, file.parent, "data.path")


def check_input(file: Location, key: str) -> None:
    if nodes := _other_nodes():
        _check(nodes, file, file, key)


def not_shared(node: str, location: Location, key: str) -> UsageError:
    if not location.is_local:
        return UsageError(f"the node {node} cannot read {location}; give every node access to it")
    return UsageError(
        f"the node {node} cannot see {location}. Set {key} to a folder that all nodes mount at the same path, or to s3://."
    )


def _other_nodes() -> dict[str, str]:
    """Map the id of each other node that can run a worker to its address."""
    if not connection.is_connected():
        return {}
    import ray

    here = ray.get_runtime_context().get_node_id()
    usable = (node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU"))
    return {node["NodeID"]: node["NodeManagerAddress"] for node in usable if node["NodeID"] != here}


def _check(nodes: dict[str, str], file: Location, location: Location, key: str) -> None:
    import ray

    look = ray.remote(num_cpus=0)(Portable.__call__)
    sees = Portable(_sees)
    answers = {node: look.options(label_selector=connection.on_node(node)).remote(sees, file) for node in nodes}
    ray.wait(list(answers.values()), num_returns=len(answers), timeout=PATIENCE_SECONDS)
    for node, answer in answers.items():
        try:
            if not ray.get(answer, timeout=0):
                raise not_shared(nodes[node], location, key)
        except ray.exceptions.RayTaskError as error:
            raise UsageError(
                f"the node {nodes[node]} cannot run this project; is it installed there? {last_line(error)}"
            ) from None
        except ray.exceptions.RayError:  # the node is going away; a worker checks again as it starts
            ray.cancel(answer)


def _sees(file: Location) -> bool:
    try:
        return file.is_file() or bool(file.children())
    except (DataError, OSError):
        return False
