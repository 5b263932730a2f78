"""The worker's gRPC server, which accepts calls only from the control plane."""

import contextlib
import datetime
import hmac
import secrets
from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import grpc
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from rewarm import v1 as pb
from rewarm._host import protocol
from rewarm._host.v1 import host_pb2
from rewarm._rpc import failures, request_ids
from rewarm._values.addresses import Address
from rewarm._values.text import snake_case
from rewarm.errors import SetupError, Unauthenticated
from rewarm_worker.api.handlers import HostService
from rewarm_worker.system import disk, file_ops, records
from rewarm_worker.v1 import Identity

Context = grpc.aio.ServicerContext[bytes, Message]
Handler: TypeAlias = "grpc.RpcMethodHandler[Any, Any]"

_OPTIONS = (
    ("grpc.max_receive_message_length", protocol.MAX_MESSAGE_BYTES),
    ("grpc.so_reuseport", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    # Buffer little of a request until its secret has been checked.
    ("grpc.http2.lookahead_bytes", 8192),
    ("grpc.http2.bdp_probe", 0),
    # Without keepalives, a replica whose machine has died would keep its execs running.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.keepalive_permit_without_calls", 1),
)


class HostServer:
    def __init__(self, listen: Address, folder: Path, instance_id: str) -> None:
        path = folder / "identity.json"
        self._identity = identity = _load_identity(path, instance_id) or _new_identity(instance_id)
        if not listen.port:
            # Reuse the last port if it is free, so that a restart keeps the worker's address.
            with contextlib.suppress(SetupError):
                listen = replace(listen, port=identity.port).check_free()
        self.address = listen.check_free()
        identity.port = self.address.port
        file_ops.write_if_changed(path, records.dumps(identity))

    def access(self) -> pb.HostAccess:
        return pb.HostAccess(secret=self._identity.secret, certificate=self._identity.certificate)

    @contextlib.asynccontextmanager
    async def serving(self, service: HostService) -> AsyncIterator[None]:
        descriptor = host_pb2.DESCRIPTOR.services_by_name["HostService"]
        handlers = {method.name: self._handler(method, service) for method in descriptor.methods}
        generic = grpc.method_handlers_generic_handler(descriptor.full_name, handlers)
        server = grpc.aio.server(handlers=[generic], options=_OPTIONS)
        pair = self._identity.key.encode(), self._identity.certificate.encode()
        try:
            server.add_secure_port(str(self.address), grpc.ssl_server_credentials([pair]))
        except RuntimeError:
            raise SetupError(f"cannot listen on {self.address}") from None
        await server.start()
        try:
            yield
        finally:
            await server.stop(None)

    def _handler(self, method: MethodDescriptor, service: HostService) -> Handler:
        handle = getattr(service, snake_case(method.name))
        request_type = GetMessageClass(method.input_type)

        async def respond(context: Context) -> Any:
            request = (
                _read_requests(context, request_type)
                if method.client_streaming
                else request_type.FromString(await failures.read_request(context))
            )
            if not method.server_streaming:
                return await handle(request)
            async with contextlib.aclosing(handle(request)) as responses:
                async for response in responses:
                    await context.write(response)
            return None

        async def serve(_: Any, context: Context) -> Any:
            with request_ids.Serving(context.invocation_metadata() or ()):
                try:
                    self._check_secret(context)
                    return await respond(context)
                except Exception as error:
                    if isinstance(error, OSError) and disk.is_full(error):
                        error = disk.full_error("write")
                    await failures.abort(context, method.name, error)

        encode = GetMessageClass(method.output_type).SerializeToString
        if method.server_streaming:
            return grpc.stream_stream_rpc_method_handler(serve, None, encode)
        return grpc.stream_unary_rpc_method_handler(serve, None, encode)

    def _check_secret(self, context: Context) -> None:
        headers: dict[str, Any] = dict(iter(context.invocation_metadata() or ()))
        given, expected = str(headers.get("authorization")), f"Bearer {self._identity.secret}"
        if not hmac.compare_digest(given.encode(), expected.encode()):
            raise Unauthenticated("SECRET_WRONG", "a worker serves only its own control plane")


async def _read_requests(context: Context, request_type: type[Message]) -> AsyncIterator[Message]:
    while isinstance(encoded := await context.read(), bytes):
        yield request_type.FromString(encoded)


def _load_identity(path: Path, instance_id: str) -> Identity | None:
    """Return the saved identity, or None. Losing it is harmless: a new one is registered."""
    with contextlib.suppress(OSError, records.Unreadable):
        identity = records.loads(Identity, path.read_bytes())
        if identity.instance_id == instance_id and identity.secret and identity.key:
            return identity
    return None


def _new_identity(instance_id: str) -> Identity:
    """Create a secret and a certificate. The certificate is pinned, so it never expires."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, protocol.TLS_NAME)])
    valid = datetime.datetime(2000, 1, 1), datetime.datetime(9999, 12, 31)
    serial, names = x509.random_serial_number(), [x509.DNSName(protocol.TLS_NAME)]
    builder = x509.CertificateBuilder(name, name, key.public_key(), serial, *valid)
    builder = builder.add_extension(x509.SubjectAlternativeName(names), critical=False)
    pem, pkcs8 = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    return Identity(
        secret=secrets.token_hex(32),
        key=key.private_bytes(pem, pkcs8, serialization.NoEncryption()).decode(),
        certificate=builder.sign(key, hashes.SHA256()).public_bytes(pem).decode(),
        instance_id=instance_id,
    )
