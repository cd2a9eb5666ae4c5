"""Certificates that need no handing out: every holder of a seed derives the same authority, and signs its own."""

import datetime
import functools
import hmac
import ipaddress
import os
import ssl
from collections.abc import Iterable
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from raybootd import memory_file

# Ray reads its certificates once, and a host's clock may be wrong, so they are valid at all times.
_VALID = datetime.datetime(1970, 1, 2), datetime.datetime(9999, 12, 31)
_PEM = serialization.Encoding.PEM
HTTP, TUNNEL = "http/1.1", "raybootd-tunnel"


class Credentials(NamedTuple):
    """Each is in PEM."""

    authority: bytes
    certificate: bytes
    key: bytes


def _key(seed: str, purpose: str) -> ec.EllipticCurvePrivateKey:
    """On P-256, which every build of gRPC accepts. A number of 248 bits is below the order of that curve."""
    digest = hmac.digest(seed.encode(), f"raybootd {purpose}".encode(), "sha256")
    return ec.derive_private_key(1 + int.from_bytes(digest[:31]), ec.SECP256R1())


def name_of(seed: str) -> str:
    """A name that tells authorities apart, and reveals nothing of the seed."""
    return f"k{hmac.digest(seed.encode(), b'raybootd name', 'sha256').hex()[:16]}.raybootd"


def issue(seed: str, hosts: Iterable[str]) -> Credentials:
    """For a client or a server that is called by any of these names and addresses."""
    signer, own = _key(seed, "authority"), _key(seed, "node")

    def signed(subject: str, key: ec.EllipticCurvePrivateKey, *extensions: x509.ExtensionType) -> bytes:
        builder = x509.CertificateBuilder(
            x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name_of(seed))]),
            x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, subject)]),
            key.public_key(),
            x509.random_serial_number(),
            *_VALID,
        )
        for extension in extensions:
            builder = builder.add_extension(extension, critical=isinstance(extension, x509.BasicConstraints))
        return builder.sign(signer, hashes.SHA256()).public_bytes(_PEM)

    names = x509.SubjectAlternativeName(
        [_general_name(host) for host in dict.fromkeys(hosts) if host.isascii()]
    )
    uses = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH])
    return Credentials(
        signed(name_of(seed), signer, x509.BasicConstraints(ca=True, path_length=0)),
        signed("raybootd node", own, x509.BasicConstraints(ca=False, path_length=None), names, uses),
        own.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()),
    )


def _general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host.partition("%")[0]))
    except ValueError:
        return x509.DNSName(host)


def context(credentials: Credentials, server: bool, protocols: list[str]) -> ssl.SSLContext:
    """Both sides must show a certificate of that authority."""
    made = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    made.verify_mode = ssl.CERT_REQUIRED
    made.set_alpn_protocols(protocols)
    made.load_verify_locations(cadata=credentials.authority.decode())
    # The ssl module reads a key only from a file, and this one is in memory.
    with os.fdopen(memory_file.create("key"), "wb", buffering=0) as file:
        file.write(credentials.certificate + b"\n" + credentials.key)
        made.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
    return made


@functools.cache
def calling(signing_key: str, protocol: str = HTTP) -> ssl.SSLContext:
    """For a call to an agent, under the server name `name_of(signing_key)`."""
    return context(issue(signing_key, [name_of(signing_key)]), False, [protocol])


def answering(signing_keys: list[str]) -> ssl.SSLContext:
    """For an agent. While the secret is being changed it has two keys, and a caller names the one that it has."""
    issued = {name_of(key): issue(key, [name_of(key)]) for key in signing_keys}
    authorities = b"".join(one.authority for one in issued.values())
    by_name = {
        name: context(one._replace(authority=authorities), True, [HTTP, TUNNEL])
        for name, one in issued.items()
    }
    first = next(iter(by_name.values()))

    def choose(connection: ssl.SSLSocket | ssl.SSLObject, name: str | None, _: object) -> None:
        connection.context = by_name.get(name or "", first)

    first.sni_callback = choose
    return first
