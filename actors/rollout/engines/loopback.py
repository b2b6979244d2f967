"""Keeps collectives off the network. NCCL and Gloo by themselves listen on a public interface, with no password."""

import os
import socket

LOOPBACK = "127.0.0.1"


def keep_on_loopback(library: str) -> None:
    """Make `NCCL` or `GLOO` use the loopback interface, here and in child processes, unless the user named another."""
    os.environ.setdefault(f"{library}_SOCKET_IFNAME", socket.if_indextoname(1))
