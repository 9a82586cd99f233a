"""The configs of the algorithms. A default of `None` is resolved from the task."""

from dataclasses import dataclass

from surefoot.core.errors import BadInput, make_unknown_name_error
from surefoot.core.validation import (
    Fraction,
    NonNegativeFloat,
    OpenUnitFloat,
    PositiveFloat,
    PositiveFraction,
    PositiveInt,
    ValidatedConfig,
)

DEFAULT_DISCOUNT = 0.99


@dataclass(frozen=True, kw_only=True)
class AlgorithmConfig(ValidatedConfig):
    """The settings of every algorithm.

    Attributes:
        final_step_share: The fraction of a full step to which the step size decays by the end of the run.
        discount: γ of the reward and of discounted limits. By default it depends on the episode lengths.
        gae_lambda: λ of generalized advantage estimation (GAE) for the reward.
        twins: Whether pairs of environments use common random numbers, for a control variate.
        hidden_sizes: The widths of the policy's hidden layers.
        recurrent: Whether the policy has a GRU, which learns what to remember. It needs on-policy learning.
        initial_noise: The initial standard deviation of continuous actions, relative to half their range.
        exploration: The maximum coefficient of the entropy bonus. 0 disables it.
        overshoot_penalty: The coefficient of the squared distance of a mean action outside its bounds.
        critic_hidden_sizes: The widths of the critic's hidden layers.
        critic_lambda: λ of the critic's targets.
        critic_learning_rate: The critic's Adam learning rate.
        critic_steps: The critic's minibatches per pass.
        critic_passes: The critic's passes over each batch.
        shaping_weight: The weight of the predicted probability of a cost, which is added to that cost.
        shaping_horizon: The number of steps that this prediction covers.
    """

    final_step_share: PositiveFraction = 0.02
    discount: OpenUnitFloat | None = None
    gae_lambda: Fraction = 0.9
    twins: bool = True
    hidden_sizes: tuple[PositiveInt, ...] = (64, 32)
    recurrent: bool = False
    initial_noise: PositiveFloat = 0.7
    exploration: NonNegativeFloat = 0.3
    overshoot_penalty: NonNegativeFloat = 0.1
    critic_hidden_sizes: tuple[PositiveInt, ...] = (64, 64)
    critic_lambda: Fraction = 0.98
    critic_learning_rate: PositiveFloat = 2e-3
    critic_steps: PositiveInt = 64
    critic_passes: PositiveFloat | None = None
    shaping_weight: NonNegativeFloat = 0.0
    shaping_horizon: PositiveInt = 20

    @property
    def limit_discount(self) -> float:
        """The discount of discounted limits."""
        return self.discount or DEFAULT_DISCOUNT

    @property
    def cost_lambda(self) -> float:
        """The λ of generalized advantage estimation for costs."""
        return self.gae_lambda

    @property
    def uses_replay(self) -> bool:
        """Whether the policy's gradients come from Q critics that are trained on a replay buffer."""
        return False

    @property
    def tightens_limits(self) -> bool:
        """Whether training targets costs below the limits."""
        return False


@dataclass(frozen=True, kw_only=True)
class TrustRegionConfig(AlgorithmConfig):
    """The settings of the natural-gradient algorithms.

    Attributes:
        max_kl: δ, the bound on the mean KL divergence of one update.
        cg_iterations: Iterations of conjugate gradients.
        damping: Added to the diagonal of the Fisher matrix.
        fisher_samples: The maximum number of steps from which the Fisher matrix is estimated.
        backtracks: The maximum number of trials of the line search.
        backtrack_ratio: The factor by which each trial shrinks the step.
    """

    max_kl: PositiveFloat | None = None
    cg_iterations: PositiveInt | None = None
    damping: PositiveFloat | None = None
    fisher_samples: PositiveInt = 1536
    backtracks: PositiveInt = 15
    backtrack_ratio: OpenUnitFloat = 0.8


@dataclass(frozen=True, kw_only=True)
class TRPO(TrustRegionConfig):
    """Trust Region Policy Optimization. It measures the costs and does not enforce their limits."""


@dataclass(frozen=True, kw_only=True)
class ConstrainedConfig(AlgorithmConfig):
    """The settings of the algorithms that enforce limits.

    Attributes:
        cost_gae_lambda: λ of GAE for the costs.
        caution: Scales the safety margin between each target and its limit. 0 targets the limit itself.
    """

    cost_gae_lambda: Fraction = 0.8
    caution: NonNegativeFloat = 1.0

    @property
    def cost_lambda(self) -> float:
        return self.cost_gae_lambda

    @property
    def tightens_limits(self) -> bool:
        return self.caution > 0


@dataclass(frozen=True, kw_only=True)
class ReplayConfig(ConstrainedConfig):
    """The settings of the algorithms that can learn from a replay buffer.

    Attributes:
        replay_ratio: With replay, the critics' gradient steps per environment step.
    """

    replay_ratio: PositiveFloat | None = None


@dataclass(frozen=True, kw_only=True)
class CPO(TrustRegionConfig, ReplayConfig):
    """Constrained Policy Optimization, with feedback control of the sampled constraints.

    Attributes:
        margin_gain: The gain of the estimate of each surrogate's bias. 0 disables that estimate.
        adaptive_step_size: Whether the step size falls after a cost has risen by more than was predicted.
        recovery_share: The fraction of the trust region's radius that recovery uses. 1 is the paper's.
        replay: Whether g and B come from Q critics that are trained on a replay buffer, which takes fewer
            steps and more time per step. None chooses by the budget and the environment's form.
    """

    margin_gain: Fraction = 0.07
    adaptive_step_size: bool = True
    recovery_share: PositiveFraction = 0.6
    replay: bool | None = None

    @property
    def uses_replay(self) -> bool:
        return bool(self.replay)


@dataclass(frozen=True, kw_only=True)
class PCPO(TrustRegionConfig, ConstrainedConfig):
    """Projection-based CPO.

    Attributes:
        margin_gain: The gain of the estimate of each surrogate's bias. 0 is the paper's.
    """

    margin_gain: Fraction = 0.07


@dataclass(frozen=True, kw_only=True)
class CTRPO(TrustRegionConfig, ConstrainedConfig):
    """Constrained TRPO, whose trust region has a barrier at each limit.

    Attributes:
        barrier: β, the weight of the barrier.
        hysteresis: The fraction of a limit by which recovery continues below the target.
    """

    barrier: PositiveFloat = 0.01
    hysteresis: Fraction = 0.05


@dataclass(frozen=True, kw_only=True)
class FirstOrderConfig(ConstrainedConfig):
    """The settings of the algorithms that use minibatch Adam.

    Attributes:
        learning_rate: The policy's initial learning rate, which follows the step-size schedule.
        passes: Passes (epochs) over each batch.
        minibatches: Minibatches per pass.
    """

    learning_rate: PositiveFloat = 1e-3
    passes: PositiveFloat = 3.0
    minibatches: PositiveInt = 32


@dataclass(frozen=True, kw_only=True)
class PPOLagrangian(FirstOrderConfig):
    """PPO with a Lagrange multiplier for each limit.

    Attributes:
        clip: ε of PPO's clipped surrogate.
        multiplier_rate: The integral gain of a multiplier on its limit's relative violation.
    """

    clip: OpenUnitFloat = 0.2
    multiplier_rate: NonNegativeFloat = 0.05


@dataclass(frozen=True, kw_only=True)
class PPOPID(PPOLagrangian):
    """PPO with a PID controller for each limit's multiplier.

    Attributes:
        proportional_gain: K_P.
        derivative_gain: K_D.
    """

    proportional_gain: NonNegativeFloat = 1.0
    derivative_gain: NonNegativeFloat = 0.5


@dataclass(frozen=True, kw_only=True)
class FOCOPS(FirstOrderConfig):
    """First-Order Constrained Optimization in Policy Space.

    Attributes:
        temperature: λ, which divides the advantages.
        max_state_kl: States whose KL divergence exceeds this are excluded from the loss.
        multiplier_rate: The learning rate of a multiplier on its limit's relative violation.
        max_multiplier: The upper bound of each multiplier.
    """

    temperature: PositiveFloat = 1.0
    max_state_kl: PositiveFloat = 0.05
    multiplier_rate: NonNegativeFloat = 0.04
    max_multiplier: PositiveFloat = 10.0


@dataclass(frozen=True, kw_only=True)
class P3O(FirstOrderConfig):
    """Penalized PPO, with an exact penalty for each limit.

    Attributes:
        clip: ε of PPO's clipped surrogate.
        penalty: κ, the weight of each penalty.
    """

    clip: OpenUnitFloat = 0.2
    penalty: PositiveFloat = 8.0


@dataclass(frozen=True, kw_only=True)
class SACLagrangian(ReplayConfig):
    """Soft actor-critic with a Lagrange multiplier for each limit, on the critics of CPO with replay.

    Attributes:
        learning_rate: The policy's initial learning rate, which follows the step-size schedule.
        multiplier_rate: The gain of each multiplier's PI controller on its limit's relative violation.
        max_multiplier: The upper bound of each multiplier, for standardized rewards and costs.
    """

    learning_rate: PositiveFloat = 1e-3
    multiplier_rate: NonNegativeFloat = 1.0
    max_multiplier: PositiveFloat = 10.0

    @property
    def uses_replay(self) -> bool:
        return True


ALGORITHMS: dict[str, AlgorithmConfig] = {
    "cpo": CPO(),
    "cpo-paper": CPO(
        max_kl=0.01, final_step_share=1, gae_lambda=0.95, cost_gae_lambda=0.95, critic_lambda=0.95,
        damping=0.005, margin_gain=0, recovery_share=1, caution=0, exploration=0, overshoot_penalty=0,
        adaptive_step_size=False, twins=False, replay=False,
    ),
    "trpo": TRPO(),
    "pcpo": PCPO(),
    "c-trpo": CTRPO(),
    "ppo-lagrangian": PPOLagrangian(),
    "ppo-pid": PPOPID(),
    "focops": FOCOPS(),
    "p3o": P3O(),
    "sac-lagrangian": SACLagrangian(),
}  # fmt: skip


def resolve_algorithm(algorithm: str | AlgorithmConfig) -> AlgorithmConfig:
    if isinstance(algorithm, AlgorithmConfig):
        return algorithm
    if not isinstance(algorithm, str) or algorithm.lower() not in ALGORITHMS:
        raise make_unknown_name_error("algorithm", algorithm, ALGORITHMS)
    return ALGORITHMS[algorithm.lower()]


def get_algorithm_name(config: AlgorithmConfig) -> str:
    """Return the name of the preset that equals `config`, or else of the first of its nearest class."""
    names = [name for name, preset in ALGORITHMS.items() if preset == config]
    for config_class in type(config).__mro__:
        names += [name for name, preset in ALGORITHMS.items() if type(preset) is config_class]
    if not names:
        raise BadInput(
            f"{type(config).__name__} is not a registered algorithm. Call register_algorithm first."
        )
    return names[0]
