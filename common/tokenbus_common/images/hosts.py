"""The values of --allowed-media-domains."""

from collections.abc import Iterable


def parse_hosts(values: Iterable[str]) -> set[str]:
    """The names as a parsed URL has them: in lower case, and in ASCII. A value may list several, with commas."""
    names = (name.strip() for value in values for name in value.split(","))
    return {_parse_host(name) for name in names if name}


def _parse_host(name: str) -> str:
    from yarl import URL  # Every process checks the settings, and few have any host.

    try:
        host = URL.build(scheme="http", host=name.strip("[]")).raw_host
    except ValueError:
        host = None
    if not host or "*" in host:
        raise ValueError(f"--allowed-media-domains takes host names with no scheme, port or wildcard, and not {name!r}")
    return host.rstrip(".")
