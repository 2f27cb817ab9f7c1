"""The locked environments of tests/environments, which hold older releases of the training libraries."""

from pathlib import Path

OLDEST, MIDDLE = (Path(__file__).parents[1] / "environments" / name for name in ("oldest", "middle"))
