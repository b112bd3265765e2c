"""What an MPI launcher, or Slurm's srun, tells a process through its environment."""

import os
import sys

from common.machine import MPI_RANK_VARIABLES

# The first that is set counts, since mpiexec may run within a Slurm job. PMIx has no variable for the size.
_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")
_OPEN_MPI_LIBRARY = "libmpi.40.dylib" if sys.platform == "darwin" else "libmpi.so.40"  # of versions 3 to 5


def announced_size() -> int | None:
    """The number of tasks that the launcher started, if it says."""
    return next((int(os.environ[name]) for name in _SIZE_VARIABLES if name in os.environ), None)


def is_in_job() -> bool:
    """A job of one task counts as none: srun sets a rank for every program that it starts."""
    return any(name in os.environ for name in MPI_RANK_VARIABLES) and announced_size() != 1


def choose_library() -> None:
    """mpi4py would load the mpich wheel, which can join neither Open MPI's launcher nor one that speaks only PMIx."""
    only_pmix = "PMIX_RANK" in os.environ and "PMI_RANK" not in os.environ
    if only_pmix or "OMPI_COMM_WORLD_RANK" in os.environ:
        os.environ.setdefault("MPI4PY_LIBMPI", _OPEN_MPI_LIBRARY)


def outside_any_job() -> dict[str, str]:
    """This process's environment, less what would tie new ranks to another launcher or its library."""
    prefixes = ("PMI_", "PMIX_", "OMPI_", "MPI4PY_LIBMPI", "MPI4PY_MPIABI")
    return {name: value for name, value in os.environ.items() if not name.startswith(prefixes)}
