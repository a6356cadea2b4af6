"""One file per covariance structure, behind the interface in `base`."""

from jaxgauss.covariances.base import Covariance, check_dense
from jaxgauss.covariances.diagonal import Diagonal
from jaxgauss.covariances.full import Full
from jaxgauss.covariances.isotropic import Isotropic
from jaxgauss.covariances.low_rank import LowRank

__all__ = ["Covariance", "Diagonal", "Full", "Isotropic", "LowRank", "check_dense"]
