"""Pickling for Ray: by Roundel's rules, but with Ray's own handles left for Ray to carry.

Ray's pickles would make NumPy arrays read-only, and cannot hold some of torch's modules. An ordinary pickle
would lose an `ObjectRef`'s owner, and Ray would not know that the object is still wanted.
"""

import ray
from ray.actor import ActorHandle

from roundel._pickling import Pickled


class RayPickled(Pickled):
    apart = (*Pickled.apart, ray.ObjectRef, ActorHandle)
