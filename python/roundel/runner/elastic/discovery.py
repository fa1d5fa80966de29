"""Finding the hosts of an elastic job."""

from roundel._job.elastic_program import HostDiscovery

__all__ = ["HostDiscovery"]
