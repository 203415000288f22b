"""Loopback ports that stay ours while a server is down, whatever other test workers do."""

import random
import socket

HOST = "127.0.0.1"
_CLUSTER_BUS_OFFSET = 10_000
# With its bus port, this stays below the ports that the kernel gives to outgoing connections.
_PORTS = range(12_000, 22_000)


class ReservedPort:
    """A free TCP port. Holding the UDP port of the same number is the claim on it."""

    def __init__(self):
        for number in random.SystemRandom().sample(_PORTS, 200):
            self._claim = socket.socket(type=socket.SOCK_DGRAM)
            try:
                self._claim.bind((HOST, number))
                for port in (number, number + _CLUSTER_BUS_OFFSET):
                    socket.create_server((HOST, port)).close()
            except OSError:
                self._claim.close()
            else:
                self.number = number
                return
        raise RuntimeError("No free loopback port")

    def release(self):
        self._claim.close()
