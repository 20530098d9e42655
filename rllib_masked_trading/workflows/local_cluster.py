"""A Ray cluster of two nodes on this machine, for trying `masked-trading submit`.

It listens on loopback alone and runs until Ctrl-C. Results that were not fetched end with it.
"""

import argparse
import logging
import os
import signal
import sys
import tempfile
import threading
from pathlib import Path

from rllib_masked_trading.workflows.cluster import confined, has_token

OBJECT_STORE_BYTES = 1 << 30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8265, help="of the dashboard and the Jobs API")
    parser.add_argument("--head-cpus", type=int, default=2)
    parser.add_argument("--worker-cpus", type=int, default=4)
    options = parser.parse_args()

    own_token = has_token()
    # Jobs run `python`, which has to be this one.
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    os.environ.pop("RAY_ADDRESS", None)

    with tempfile.TemporaryDirectory(prefix="ray-") as folder:
        # Ray notes a cluster's address here, and a plain `ray.init()` would join it.
        os.environ["RAY_TMPDIR"] = folder
        with confined() as starting:
            from ray.cluster_utils import Cluster

            logging.getLogger("ray").setLevel(logging.ERROR)
            with starting:
                cluster = Cluster()
                shared = {"object_store_memory": OBJECT_STORE_BYTES}
                head = cluster.add_node(
                    num_cpus=options.head_cpus,
                    include_dashboard=True,
                    dashboard_port=options.port,
                    dashboard_agent_listen_port=0,
                    **shared,
                )
                worker = cluster.add_node(num_cpus=options.worker_cpus, **shared)

            signal.signal(signal.SIGTERM, signal.default_int_handler)
            print(f"Jobs API:    http://{head.webui_url}")
            print(f"RAY_ADDRESS: {head.gcs_address}")
            print(f"Worker node: process {worker.all_processes['raylet'][0].process.pid}")
            if not own_token:
                print(f"To submit:   export RAY_AUTH_TOKEN={os.environ['RAY_AUTH_TOKEN']}")
            print("Ready. Ctrl-C ends the cluster.", flush=True)
            try:
                threading.Event().wait()
            except KeyboardInterrupt:
                cluster.shutdown()


if __name__ == "__main__":
    try:
        main()
    except OSError as error:
        sys.exit(f"error: {error}")
