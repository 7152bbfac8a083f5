"""An install without the extras takes whatever version of a host is there."""

#: As in pyproject.toml.
OLDEST = {"torch": (2, 10), "transformers": (5, 19)}


def too_old_reason(host: str, version: str) -> str | None:
    """Why this version of a host is not served, or None if it is."""
    if tuple(map(int, version.split(".")[:2])) >= OLDEST[host]:
        return None
    return f"Headwise needs {host} {'.'.join(map(str, OLDEST[host]))} or later, and this is {version}"
