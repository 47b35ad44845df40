"""These are the folders that kernelctl ships, and those that the environment names."""

import os
from pathlib import Path

KERNELS = (Path(__file__).parents[1] / "kernels").resolve()
PROFILES = (Path(__file__).parents[1] / "profiles").resolve()


def cache_folder() -> Path:
    """Return the folder that holds the journal and the compiled cubins."""
    if named := os.environ.get("KERNELCTL_CACHE"):
        return expand_home(named)
    return expand_home(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "kernelctl"


def folders_in(variable: str) -> list[Path]:
    """Return the folders that an environment variable lists, separated as in PATH."""
    return [expand_home(part) for part in os.environ.get(variable, "").split(os.pathsep) if part]


def expand_home(path: str | Path) -> Path:
    """Return the path with `~` or `~user` expanded. An unknown user's stays as it is, as in a shell."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
