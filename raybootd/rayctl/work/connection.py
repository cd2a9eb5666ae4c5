"""A lasting connection to one of Ray's servers, which keeps count of what its calls have cost."""

import contextlib
import os
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from typing import Any

import grpc

from raybootd.core.hostlist import join_port
from raybootd.rayctl.rpc import RayError, Rpc, decode, open_channel
from raybootd.rayctl.work import names
from raybootd.rayctl.work.messages import messages, publisher

TIMEOUT = 30.0
# CPU seconds of GCS and the agent together, as benchmarks/work_record.py has found them.
CALL_COST = 1e-3
BYTE_COST = 4e-8
# GCS answers a poll after 5 minutes of silence at the latest. One that is gone never does.
POLL_TIMEOUT = 330.0
_KEYS_A_CALL = 200


class Connection:
    """After any failure the next call connects anew, so that none waits out an old backoff."""

    def __init__(self, server: Rpc) -> None:
        self._server = server
        self._metadata = (("authorization", f"Bearer {server.token}"),) if server.token else ()
        self._channel: grpc.aio.Channel | None = None
        # An estimate, in CPU seconds.
        self.cost = 0.0

    def close(self) -> None:
        """A channel closes when its last call has ended."""
        self._channel = None

    async def _open(self) -> grpc.aio.Channel:
        self._channel = self._channel or await open_channel(join_port(self._server.host, self._server.port))
        return self._channel

    @contextlib.contextmanager
    def _failing_plainly(self, method: names.Method) -> Iterator[None]:
        try:
            yield
        except grpc.aio.AioRpcError as error:
            self.close()
            raise RayError(f"{method.name}: {error.code().name}") from None
        except OSError as error:
            raise RayError(f"Ray's TLS files: {error}") from None

    async def call(self, method: names.Method, timeout: float = TIMEOUT, **fields: object) -> Any:
        request = messages()[f"{method.name}Request"](**fields).SerializeToString()
        with self._failing_plainly(method):
            channel = await self._open()
            send: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(method.path)
            answer = await send(request, timeout=timeout, metadata=self._metadata)
        self.cost += CALL_COST + BYTE_COST * len(answer)
        reply = decode(messages()[f"{method.name}Reply"], answer)
        if reply.status.code:
            raise RayError(f"{method.name}: {reply.status.message or f'status {reply.status.code}'}")
        return reply

    async def stream(self, method: names.Method, **fields: object) -> AsyncIterator[Any]:
        request = messages()[f"{method.name}Request"](**fields).SerializeToString()
        with self._failing_plainly(method):
            channel = await self._open()
            send: grpc.aio.UnaryStreamMultiCallable[bytes, bytes] = channel.unary_stream(method.path)
            async for answer in send(request, metadata=self._metadata):
                yield decode(messages()[f"{method.name}Reply"], answer)

    async def values(self, namespace: bytes, keys: Sequence[str]) -> dict[str, bytes]:
        """Those of these keys that GCS's key-value store has."""
        found: dict[str, bytes] = {}
        for first in range(0, len(keys), _KEYS_A_CALL):
            some = [key.encode() for key in keys[first : first + _KEYS_A_CALL]]
            reply = await self.call(names.KV_GET, namespace=namespace, keys=some)
            found |= {entry.key.decode(): entry.value for entry in reply.results}
        return found

    async def subscribe(self, channel: str) -> AsyncGenerator[Sequence[Any], None]:
        """Batches of messages, of which the first is empty and says that the subscription stands."""
        service, me = publisher(channel), os.urandom(28)

        async def command(kind: str, timeout: float) -> None:
            commands = [{"channel_type": channel, kind: {}}]
            await self.call(
                names.Method(service, names.SUBSCRIBE), timeout, subscriber_id=me, commands=commands
            )

        await command("subscribe_message", TIMEOUT)
        try:
            yield ()
            last, source = 0, b""
            while True:
                reply = await self.call(
                    names.Method(service, names.POLL),
                    POLL_TIMEOUT,
                    subscriber_id=me,
                    max_processed_sequence_id=last,
                    publisher_id=source,
                )
                if source and reply.publisher_id != source:
                    raise RayError("GCS has been replaced")
                source = reply.publisher_id
                last = max([last, *(message.sequence_id for message in reply.pub_messages)])
                yield reply.pub_messages
        finally:
            # Or GCS would keep every message for minutes.
            with contextlib.suppress(RayError):
                await command("unsubscribe_message", 1.0)
