"""Who is calling, by address."""

from collections.abc import Sequence
from functools import lru_cache
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network
from wsgiref.types import WSGIEnvironment

Address = IPv4Address | IPv6Address
MAX_HOPS = 16


@lru_cache(maxsize=4096)
def _parse(text: str) -> Address | None:
    try:
        address = ip_address(text.partition("%")[0])
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def client_address(
    environ: WSGIEnvironment, trusted: Sequence[IPv4Network | IPv6Network]
) -> Address:
    """The nearest hop that is not a trusted proxy. What lies beyond it could be forged."""
    address = _parse(environ.get("REMOTE_ADDR", "")) or IPv4Address("127.0.0.1")  # a unix socket
    if forwarded := environ.get("HTTP_X_FORWARDED_FOR"):
        for hop in reversed(forwarded.split(",")[-MAX_HOPS:]):
            if not any(address in network for network in trusted):
                break
            if (earlier := _parse(hop.strip()[:64])) is None:
                break
            address = earlier
    return address


def subscriber(address: Address) -> str:
    """One customer of a provider: an IPv4 address, or an IPv6 /64."""
    return str(address if address.version == 4 else ip_network((address, 64), strict=False))


def network(address: Address) -> str:
    """Returns the address's /24 (IPv4) or /48 (IPv6), in hex.

    That is wide enough for a place whose address changes to count as one network.
    """
    return address.packed[: 3 if address.version == 4 else 6].hex()
