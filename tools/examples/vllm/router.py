"""Sends each request to a prefiller, and then with the prefiller's ticket to a decoder.

python router.py --prefiller http://127.0.0.1:8100 --decoder http://127.0.0.1:8200
"""

import argparse
import asyncio
import itertools
import logging
from collections.abc import AsyncIterator
from typing import Any

import aiohttp
from aiohttp import web

PATHS = ["/v1/completions", "/v1/chat/completions"]
# Past this, the decoder computes the prompt itself.
PREFILL_SECONDS = 300


class Router:
    def __init__(self, prefillers: list[str], decoders: list[str]) -> None:
        self.prefillers, self.decoders = itertools.cycle(prefillers), decoders
        self.turns = itertools.count()

    async def lifetime(self, _: web.Application) -> AsyncIterator[None]:
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(sock_connect=5)
        ) as self.session:
            yield

    async def prefill(self, path: str, body: dict[str, Any], headers: dict[str, str]) -> Any:
        """The parameters for the decoder, or None if it has to compute the prompt."""
        prompt = body.get("prompt")
        if isinstance(prompt, list) and len(prompt) > 1 and not isinstance(prompt[0], int):
            return None  # vLLM answers a batch of prompts with only one ticket.
        ignored = ("max_completion_tokens", "min_tokens", "n", "stream", "stream_options")
        body = {key: value for key, value in body.items() if key not in ignored}
        body.update(max_tokens=1, kv_transfer_params={"do_remote_decode": True})
        url = next(self.prefillers) + path
        timeout = aiohttp.ClientTimeout(PREFILL_SECONDS, sock_connect=5)
        try:
            async with self.session.post(url, json=body, headers=headers, timeout=timeout) as reply:
                reply.raise_for_status()
                return (await reply.json()).get("kv_transfer_params")
        except (aiohttp.ClientError, asyncio.TimeoutError) as error:
            logging.warning("The prefill at %s failed: %r", url, error)
            return None

    async def handle(self, request: web.Request) -> web.StreamResponse:
        try:
            body = await request.json()
        except ValueError:
            body = None
        if not isinstance(body, dict):
            raise web.HTTPBadRequest(text="The body must be a JSON object.")
        headers = {key: request.headers[key] for key in ["Authorization"] if key in request.headers}
        # Whatever the client has put there is replaced.
        body["kv_transfer_params"] = await self.prefill(request.path, body, headers)
        turn = next(self.turns) % len(self.decoders)
        for decoder in self.decoders[turn:] + self.decoders[:turn]:
            try:
                reply = await self.session.post(decoder + request.path, json=body, headers=headers)
            except aiohttp.ClientError as error:
                logging.warning("The decoder at %s failed: %r", decoder, error)
                continue
            async with reply:
                response = web.StreamResponse(status=reply.status)
                response.content_type = reply.content_type
                await response.prepare(request)
                async for chunk in reply.content.iter_any():
                    await response.write(chunk)
                return response
        raise web.HTTPBadGateway(text="No decoder answers.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prefiller", nargs="+", required=True, metavar="URL")
    parser.add_argument("--decoder", nargs="+", required=True, metavar="URL")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    options = parser.parse_args()
    router = Router(options.prefiller, options.decoder)
    application = web.Application(client_max_size=64 << 20)
    application.cleanup_ctx.append(router.lifetime)
    application.add_routes(web.post(path, router.handle) for path in PATHS)
    # When a client leaves, its request to the engine is closed, and vLLM aborts it.
    web.run_app(application, host=options.host, port=options.port, handler_cancellation=True)


if __name__ == "__main__":
    main()
