"""Array types, and the read-only interface of a model that policy evaluation and the formats depend on.

Shapes: S states, A actions, SA state-action pairs (index s·A + a), C choices, T steps of a horizon,
L limits, and K signals. A choice is an available state-action pair. A signal is the reward or a cost.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Int

type Criterion = Literal["discounted", "total", "horizon", "average"]
type MatrixLike = ArrayLike | sparse.sparray | sparse.spmatrix
#: The name or the index of a state.
type StateLabel = int | str

type FloatArray = NDArray[np.float64]
#: A number in the working precision, and an array of them: float64, or objects of type `Decimal`. The two
#: types never meet in one computation, so both are checked as `float`.
type Real = float
type RealArray = np.ndarray
type IndexArray = NDArray[np.integer]
#: indptr, indices and data of a CSR matrix.
type CsrArrays = tuple[IndexArray, IndexArray, FloatArray]

type StateVector = Float[np.ndarray, " S"]
type StateMask = Bool[np.ndarray, " S"]
type ChoiceVector = Float[np.ndarray, " C"]
type ChoiceMask = Bool[np.ndarray, " C"]
type ChoiceSignals = Float[np.ndarray, "K C"]
type ActionTable = Float[np.ndarray, "S A"]
type ActionMask = Bool[np.ndarray, "S A"]
type Signals = Float[np.ndarray, "K SA"]
type StateSignals = Float[np.ndarray, "K S"]
type SignalVector = Float[np.ndarray, " K"]
type LimitVector = Float[np.ndarray, " L"]
#: Action probabilities. The leading axis exists only with a horizon.
type TabularPolicy = Float[np.ndarray, "*T S A"]
#: Action indices. The leading axis exists only with a horizon.
type DeterministicPolicy = Int[np.ndarray, "*T S"]
#: The expected discounted number of visits to each state-action pair.
type OccupancyMeasure = Float[np.ndarray, "*T S A"]
#: The solvers' forms of a policy: the probability of each choice, or the index of each state's choice.
type ChoiceProbabilities = Float[np.ndarray, "*T C"]
type ChoicePolicy = Int[np.ndarray, "*T S"]
#: A `TabularPolicy`, in sparse form if the dense one would be far larger than the model.
type PolicyArray = TabularPolicy | sparse.sparray
#: The weight and the probabilities of each component of a mixture.
type ChoiceMixture = list[tuple[float, ChoiceProbabilities]]


@dataclass(frozen=True)
class PolicyMixture:
    """Stationary policies, of which one is drawn at the start and then followed for ever.

    Attributes:
        weights: The probability of drawing each policy.
        policies: The (S, A) action probabilities of each policy.
    """

    weights: tuple[float, ...]
    policies: tuple[PolicyArray, ...]


class TabularModel(Protocol):
    """The data of a `FiniteCMDP`, for the modules that it imports. Its docstring describes each attribute."""

    states: int
    actions: int
    state_names: tuple[str, ...] | None
    action_names: tuple[str, ...] | None
    cost_names: tuple[str, ...]
    criterion: Criterion
    discount: float
    horizon: int | None
    start: StateVector
    terminal: StateMask
    choice_offsets: IndexArray
    choice_states: IndexArray
    choice_actions: IndexArray
    choice_transitions: sparse.csr_array
    choice_signals: ChoiceSignals

    def get_transition_signals(self) -> Float[np.ndarray, "K transitions"]: ...

    def validate_policy(self, policy: MatrixLike) -> TabularPolicy: ...

    def to_choice_probabilities(self, policy: MatrixLike) -> ChoiceProbabilities: ...

    def get_state_name(self, state: int) -> str: ...
