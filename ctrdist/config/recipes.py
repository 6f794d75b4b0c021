"""The job files that come with ctrdist."""

from pathlib import Path


def folder() -> Path:
    """Inside the package once it is installed, and beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / "jobs" if (package / "jobs").is_dir() else package.parent / "jobs"
