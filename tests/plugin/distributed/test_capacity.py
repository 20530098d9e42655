import json
import os
import subprocess
import sys

import pytest

from rllib_masked_trading.plugin.distributed.capacity import fits
from tests.processes import closed_port

CPU, HALF_GPU = {"CPU": 1}, {"CPU": 1, "GPU": 0.5}


@pytest.mark.parametrize(
    ("bundles", "nodes", "expected"),
    [
        ([CPU] * 3, [{"CPU": 1}, {"CPU": 2}], True),
        ([CPU] * 4, [{"CPU": 1}, {"CPU": 2}], False),
        ([{"CPU": 3}], [{"CPU": 2}, {"CPU": 2}], False),  # a bundle cannot be split
        ([HALF_GPU], [{"CPU": 64}], False),
        ([CPU, HALF_GPU, HALF_GPU], [{"CPU": 1}, {"CPU": 2, "GPU": 1}], True),
        ([HALF_GPU, HALF_GPU], [{"CPU": 9}, {"CPU": 1, "GPU": 1}], False),  # CPUs are elsewhere
        ([{"GPU": 0.6}] * 3, [{"GPU": 2}], False),  # 1.8 in all, but one on each device
        ([{"GPU": 0.1}] * 10, [{"GPU": 1}], True),
    ],
)
def test_bundles_fit_only_whole_on_one_node(bundles, nodes, expected):
    assert fits(bundles, nodes) is expected


# Ray's real autoscaler, with its provider that "launches" nodes as local processes.
AUTOSCALED = """
import sys
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.plugin.distributed.capacity import require_resources
from rllib_masked_trading.workflows.cluster import confined
with confined() as starting:
    import ray
    from ray.cluster_utils import Cluster
    with starting:
        cluster = Cluster()
        cluster.add_node(
            num_cpus=1, include_dashboard=False, gcs_server_port=int(sys.argv[2]),
            autoscaling_config=sys.argv[1],
        )
    ray.init(cluster.address, log_to_driver=False)
    for count in (3, 2):
        try:
            require_resources([{"CPU": 1}] + [{"CPU": 1, "GPU": 1}] * count, "the run")
            print("accepted", count)
        except UserError as error:
            print(error)
    print({group["state"] for group in ray.util.placement_group_table().values()})
"""
COMMANDS = (
    "initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray",
)  # fmt: skip


def test_an_autoscaler_is_asked_what_it_can_add(tmp_path, ray_folder):
    port, head = closed_port(), "f" * 51 + "00000"
    config = {
        "cluster_name": "test",
        "max_workers": 2,
        "provider": {
            "type": "external",
            "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
            "gcs_address": f"127.0.0.1:{port}",
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
        },
        "auth": {},
        "file_mounts": {},
        "cluster_synced_files": [],
        **{f"{kind}_commands": [] for kind in COMMANDS},
        "head_node_type": "ray.head.default",
        "available_node_types": {
            "ray.head.default": {"resources": {"CPU": 1}, "node_config": {}, "max_workers": 0},
            "gpu": {"resources": {"CPU": 1, "GPU": 1}, "node_config": {}, "max_workers": 2},
        },
    }
    (tmp_path / "cluster.json").write_text(json.dumps(config))
    environment = os.environ | {
        "RAY_TMPDIR": str(ray_folder),
        "RAY_FAKE_CLUSTER": "1",
        "RAY_enable_autoscaler_v2": "1",
        "RAY_CLOUD_INSTANCE_ID": head,
        "RAY_OVERRIDE_NODE_ID_FOR_TESTING": head,
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
    }
    command = [sys.executable, "-c", AUTOSCALED, tmp_path / "cluster.json", str(port)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "the run needs 1 × (1 CPU) + 3 × (1 CPU, 1 GPU)" in done.stdout
    assert "its autoscaler cannot add enough" in done.stdout
    assert "accepted 2" in done.stdout
    assert "{'REMOVED'}" in done.stdout
