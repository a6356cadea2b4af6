"""Score each row of a table against the Gaussian of its own group."""

import numpy as np
import pandas as pd
from scipy import stats

import jaxgauss as jg

# Each of 500 pumps has its own working point, and its temperature follows its load.
rng = np.random.default_rng(0)
pump = rng.integers(500, size=100_000)
load = rng.uniform(20, 80, 500)[pump] + rng.normal(0, 5, len(pump))
heat = rng.uniform(10, 40, 500)[pump] + 0.5 * load + rng.normal(0, 0.5, len(pump))
table = pd.DataFrame({"pump": [f"P{i:03}" for i in pump], "load": load, "temperature": heat})
faults = [10, 2_000, 70_000]
table.loc[faults, "temperature"] += 4  # too little to stand out in that column alone

readings = table[["load", "temperature"]]
labels, _ = pd.factorize(table["pump"])
pumps = jg.fit_groups(readings, labels).raise_if_failed().model
table["distance"] = np.asarray(pumps[labels].mahalanobis_squared(readings))
table["p_value"] = stats.chi2(pumps.dim).sf(table["distance"])
print(table.nlargest(5, "distance"))
