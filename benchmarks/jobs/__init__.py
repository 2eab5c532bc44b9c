"""The sweep's jobs. Importing a module adds its jobs to `JOBS`."""

from . import attention, interfaces, models, ops  # noqa: F401
from .job import JOBS, PRECISIONS, STOPWATCH, SYSTEMS, Draw

__all__ = ["JOBS", "PRECISIONS", "STOPWATCH", "SYSTEMS", "Draw"]
