"""Runs a user's function or controller in many environments, with separate memory for each episode.

A controller can keep memory anywhere: in its attributes, a closure, a default argument or a global variable.
If interleaved episodes shared that memory, a certificate would describe a policy that the user never deploys.

| Step | Module            | Task                                                                    |
|------|-------------------|-------------------------------------------------------------------------|
| 1    | `state_graph`     | Find the mutable objects and the `variables` that the callable reaches. |
| 2    | `state_copier`    | Copy them for each episode, except random generators and large data.    |
| 3    | `invocation`      | Swap an episode's values into the variables for the duration of a call. |
| 4    | `change_detector` | Detect writes to what is shared, and repeat from step 1.                |

Start with `controller`, which runs these steps, and `pool`, which holds one state for each environment.
Step 1 uses `introspection` to classify objects and `name_usage` to analyze bytecode. Unlike
`core.object_graph`, which visits a bounded number of objects, it must find everything that a copy duplicates.
"""

from surefoot.policies.controllers.controller import Controller
from surefoot.policies.controllers.invocation import PolicyFunction
from surefoot.policies.controllers.pool import ControllerPool

__all__ = ["Controller", "ControllerPool", "PolicyFunction"]
