"""An install without the extras takes whatever version of a host is there."""

import warnings

#: As in pyproject.toml.
OLDEST = {"torch": (2, 13), "transformers": (5, 26)}


def warn_if_too_old(host: str, version: str) -> None:
    if tuple(map(int, version.split(".")[:2])) < OLDEST[host]:
        oldest = ".".join(map(str, OLDEST[host]))
        warnings.warn(
            f"Headwise needs {host} {oldest} or later. With {version}, some calls fail and a few give wrong results",
            stacklevel=2,
        )
