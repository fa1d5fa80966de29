"""Finding this process's place in a job from the environment that its launcher gave it."""

from roundel._comm.launch import Launch
from roundel._comm.launchers import foreign, meeting, own


def detect() -> Launch | None:
    """Return the launch that the environment describes, or None if this process is on its own.

    Raises ValueError, naming the variable, if the description is incomplete or malformed.
    """
    if job := own.Job.from_environment():
        job.keep_launcher_informed()
        return job.launch()
    place = foreign.find_place()
    return meeting.launch_at(place) if place is not None and place.size > 1 else None
