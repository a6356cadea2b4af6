"""Naming the public pytrees for `jax.export`, so that exported functions take and return them."""

import json

import jax

from jaxgauss.covariances import Diagonal, Full, Isotropic, LowRank
from jaxgauss.distributions.gaussian import Gaussian, PrincipalAxes
from jaxgauss.distributions.linear import LinearGaussian, Posterior
from jaxgauss.distributions.mixture import Mixture
from jaxgauss.distributions.state_space import Paths, States, StateSpace
from jaxgauss.estimators.gradient_check import GradientCheck
from jaxgauss.estimators.moments import Moments
from jaxgauss.estimators.result import Fit
from jaxgauss.estimators.summary import Summary


def register() -> None:
    """Serialised programs hold these names, so a class that is renamed must keep its old one."""
    structures = Diagonal, Full, Isotropic, LowRank
    for node in *structures, Fit, Gaussian, LinearGaussian, Mixture, Moments, StateSpace:
        jax.export.register_pytree_node_serialization(
            node,
            serialized_name=f"jaxgauss.{node.__name__}",
            serialize_auxdata=lambda static: json.dumps(static).encode(),
            deserialize_auxdata=lambda stored: tuple(
                tuple(a) if isinstance(a, list) else a for a in json.loads(stored)
            ),
        )
    for named in GradientCheck, Paths, Posterior, PrincipalAxes, States, Summary:
        name = f"jaxgauss.{named.__name__}"
        jax.export.register_namedtuple_serialization(named, serialized_name=name)
