"""Maps the name of each kind of limit to its `Constraint` class."""

from surefoot.constraints.base import Constraint
from surefoot.constraints.kinds import (
    DiscountedConstraint,
    EpisodeConstraint,
    ProbabilityConstraint,
    StepConstraint,
)
from surefoot.core.errors import make_unknown_name_error

CONSTRAINT_CLASSES: dict[str, type[Constraint]] = {
    constraint_class.kind: constraint_class
    for constraint_class in (EpisodeConstraint, StepConstraint, DiscountedConstraint, ProbabilityConstraint)
}


def get_constraint_class(kind: str) -> type[Constraint]:
    if kind not in CONSTRAINT_CLASSES:
        raise make_unknown_name_error("kind of limit", kind, CONSTRAINT_CLASSES)
    return CONSTRAINT_CLASSES[kind]
