"""The relay benchmark's flows, through a real gateway. Their times are not judged."""

import asyncio

import pytest

from benchmarks.common.canned_server import canned_server
from benchmarks.common.replies import REPLIES
from benchmarks.relay.client import connections
from benchmarks.relay.contestants import corral
from benchmarks.relay.flows import FLOWS
from tests.lab.processes import free_port


@pytest.mark.parametrize("stream", [False, True])
async def test_each_flow_is_answered_and_is_translated_if_it_says_so(tmp_path, stream):
    reached, port = [], free_port()

    def answer(transport, replies, stream):
        reached.append(replies)
        transport.write(replies.opening + 2 * replies.token + replies.closing if stream else replies.whole)

    async with await canned_server(port, answer):
        gateway = corral(tmp_path, f"http://127.0.0.1:{port}", "--no-sessions")
        try:
            await asyncio.to_thread(gateway.start)
            for flow in FLOWS.values():
                async with connections(gateway.port, 1, flow) as [client]:
                    await client.send(stream)
                assert reached == [REPLIES[b"/api/chat" if flow.translated else flow.path.encode()]], flow
                reached.clear()
        finally:
            gateway.kill()
