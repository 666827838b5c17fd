"""A Ray cluster of two one-core nodes on loopback. It prints its address and the second node's id.

A line on standard input kills the second node, and the end of the input stops the cluster.
"""

import os
import sys
from pathlib import Path

home = Path(sys.argv[1])
# As in simulation/ray_session.py: with these, Ray contacts nothing.
(home / "ray_bootstrap_config.yaml").write_text("{}")
os.environ |= {
    "HOME": str(home),
    "RAY_TMPDIR": str(home),
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "500",
}


def main(gpus):
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    try:
        cluster.add_node(num_gpus=gpus, include_dashboard=False)
        second = cluster.add_node(num_gpus=gpus, object_store_memory=1 << 28)
        print("cluster", cluster.gcs_address, second.node_id, flush=True)
        if sys.stdin.readline():
            cluster.remove_node(second, allow_graceful=False)
            sys.stdin.read()
    finally:
        cluster.shutdown()


main(int(sys.argv[2]))
