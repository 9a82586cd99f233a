"""Conversion of OpenAI Gym's spaces."""

import numpy as np
from gymnasium import spaces

import surefoot as sf
from small_envs import ConstantObservation
from surefoot.core.action_spec import ActionSpec
from surefoot.core.observation_spec import ObservationSpec


def make_gym_space(class_name, **attributes):
    """Return an object with the class name and attributes of an OpenAI Gym space."""
    return type(class_name, (), attributes)()


def test_gym_spaces_have_the_specs_of_gymnasium_spaces():
    box = make_gym_space("Box", low=np.zeros(2), high=np.full(2, np.inf), dtype=np.float32)
    pairs = [
        (box, spaces.Box(0, np.inf, (2,))),
        (make_gym_space("Discrete", n=16), spaces.Discrete(16)),
        (make_gym_space("MultiDiscrete", nvec=np.array([2, 3])), spaces.MultiDiscrete([2, 3])),
        (make_gym_space("MultiBinary", n=3), spaces.MultiBinary(3)),
    ]
    gym_spaces, gymnasium_spaces = zip(*pairs, strict=True)
    assert list(map(ActionSpec.from_space, gym_spaces)) == list(map(ActionSpec.from_space, gymnasium_spaces))
    nested = make_gym_space("Dict", spaces={"all": make_gym_space("Tuple", spaces=gym_spaces)})
    assert ObservationSpec.from_space(nested) == ObservationSpec.from_space(
        spaces.Dict(all=spaces.Tuple(gymnasium_spaces))
    )


def test_environment_with_gym_spaces_is_certified():
    space = make_gym_space("Discrete", n=16)
    certificate = sf.certify(lambda obs: obs + 1, lambda: ConstantObservation(space, space, 2), {"cost": 20})
    assert certificate.costs["cost"].mean == 3
