# The public names. `__init__.py` reads this file, and imports each name on first use.
from . import bounds
from .algorithms.cpi.result import Improvement
from .api.certify import certify, compare
from .api.check import ConformanceReport, check_env
from .api.cpi import cpi
from .api.export import export
from .api.record_logged import record
from .api.replay import replay
from .api.report import report
from .api.resume import resume
from .api.run import Run
from .api.sweep import Sweep, sweep
from .api.train import train
from .constraints.limit import Limit
from .core.config import CPO, CTRPO, FOCOPS, P3O, PCPO, PPOPID, TRPO, PPOLagrangian, SACLagrangian
from .core.errors import BadInput, Infeasible, RunFailed, SurefootError, Unbounded
from .envs.reward_cost import Step
from .evaluation.certificate import Certificate, Comparison
from .jax_utils.sharding import join_hosts
from .offline.dataset import Dataset
from .offline.dither import Dither
from .optimization.trust_region import TrustRegionStep
from .optimization.trust_region_step import trust_region_step
from .policies.base import Policy
from .storage.policy_loader import load
from .tabular.base import PolicyMixture
from .tabular.model import FiniteCMDP
from .tabular.solvers.solve import Solution, solve
from .tasks.registry import make, make_vector

__version__: str
__all__ = [
    "CPO",
    "CTRPO",
    "FOCOPS",
    "P3O",
    "PCPO",
    "PPOPID",
    "TRPO",
    "BadInput",
    "Certificate",
    "Comparison",
    "ConformanceReport",
    "Dataset",
    "Dither",
    "FiniteCMDP",
    "Improvement",
    "Infeasible",
    "Limit",
    "PPOLagrangian",
    "Policy",
    "PolicyMixture",
    "Run",
    "RunFailed",
    "SACLagrangian",
    "Solution",
    "Step",
    "SurefootError",
    "Sweep",
    "TrustRegionStep",
    "Unbounded",
    "bounds",
    "certify",
    "check_env",
    "compare",
    "cpi",
    "export",
    "join_hosts",
    "load",
    "make",
    "make_vector",
    "record",
    "replay",
    "report",
    "resume",
    "solve",
    "sweep",
    "train",
    "trust_region_step",
]
