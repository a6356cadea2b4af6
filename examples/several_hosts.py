"""Fit one Gaussian and one mixture to rows that are spread over several processes.

Start it once for each process. Each reads only its own rows, and only moments cross the network.
"""

import argparse

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding, PartitionSpec

import jaxgauss as jg

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("rows", help="this process's rows (n, p), as a .npy file")
parser.add_argument("result", help="the .npz file that process 0 writes")
parser.add_argument("--process", type=int, required=True, help="from 0")
parser.add_argument("--processes", type=int, default=2)
parser.add_argument("--coordinator", default="127.0.0.1:29500", help="an address of process 0")
parser.add_argument("--components", type=int, default=3)
parser.add_argument(
    "--patience", type=int, default=60, help="seconds to wait for a late or silent process"
)
options = parser.parse_args()

own = np.load(options.rows)
jax.distributed.initialize(
    options.coordinator,
    options.processes,
    options.process,
    coordinator_bind_address=options.coordinator,
    cluster_detection_method="deactivate",
    initialization_timeout=options.patience,
    heartbeat_timeout_seconds=options.patience,
    shutdown_timeout_seconds=options.patience,
)
print(f"process {options.process} holds {len(own):,} rows", flush=True)

# Every device holds equally many rows, so rows of weight zero fill up the shorter parts.
longest = int(multihost_utils.process_allgather(np.int32(len(own))).max())
missing = longest + -longest % jax.local_device_count() - len(own)
by_rows = NamedSharding(jax.make_mesh((jax.device_count(),), ("rows",)), PartitionSpec("rows"))
x, weights = (
    jax.make_array_from_process_local_data(by_rows, part)
    for part in (np.pad(own, ((0, missing), (0, 0))), np.pad(np.ones(len(own)), (0, missing)))
)

gaussian = jg.fit(x, weights=weights).raise_if_failed().model
fit = jg.fit_mixture(jax.random.key(0), x, options.components, weights=weights).raise_if_failed()
arrays = {"mean": gaussian.mean, "cov": gaussian.cov, "weights": fit.model.weights}
arrays |= {"means": fit.model.components.mean, "covs": fit.model.components.cov}
arrays = jax.device_get(arrays)

# This waits for every process, so nothing is reported unless all of them came through.
jax.distributed.shutdown()
if options.process == 0:
    np.savez(options.result, **arrays)
    print(f"fitted {float(fit.count):,.0f} rows; mixture weights {arrays['weights']}")
