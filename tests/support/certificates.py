"""A certificate for loopback, signed by an authority that lives as long as this process."""

import functools
import subprocess
import tempfile
from pathlib import Path

_CONFIG = """\
[req]
distinguished_name = name
[name]
[authority]
basicConstraints = critical, CA:TRUE
keyUsage = critical, keyCertSign
subjectKeyIdentifier = hash
[server]
subjectAltName = IP:127.0.0.1, DNS:localhost
authorityKeyIdentifier = keyid
"""
_COMMANDS = (
    "ecparam -genkey -name prime256v1 -out ca.key",
    "ecparam -genkey -name prime256v1 -out server.key",
    "req -x509 -config openssl.cnf -extensions authority -key ca.key -subj /CN=test-ca"
    " -sha256 -days 7 -out ca.crt",
    "req -new -config openssl.cnf -key server.key -subj /CN=localhost -out server.csr",
    "x509 -req -in server.csr -CA ca.crt -CAkey ca.key -set_serial 1 -sha256 -days 7"
    " -extfile openssl.cnf -extensions server -out server.crt",
)


class Certificates:
    def __init__(self):
        self._temporary = tempfile.TemporaryDirectory(prefix="redis-tls-")
        directory = Path(self._temporary.name)
        (directory / "openssl.cnf").write_text(_CONFIG)
        for command in _COMMANDS:
            subprocess.run(
                ["openssl", *command.split()], cwd=directory, check=True, capture_output=True
            )
        self.ca = str(directory / "ca.crt")
        self.cert = str(directory / "server.crt")
        self.key = str(directory / "server.key")


@functools.cache
def certificates():
    return Certificates()
