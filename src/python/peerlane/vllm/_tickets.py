"""A ticket tells a decoder where a prompt's pages are.

It travels through routers and clients, so it is signed: nobody without the secret can make a
decoder connect anywhere, or read pages that were not lent for this very prompt.
"""

import base64
import hmac
import json
from dataclasses import dataclass
from typing import NamedTuple

# Engines that differ in this refuse each other's tickets. It covers all that they exchange.
_VERSION = "2"


class Refused(Exception):
    """These pages must not be loaded. The message says why."""


class Lease(NamedTuple):
    """It holds while `slot` of the prefiller's lease table contains `id`."""

    prefiller: str
    address: str
    slot: int
    id: int
    seconds: float


class Fingerprint(NamedTuple):
    """Of what a rank computes a request's pages with."""

    weights: str
    adapter: str = ""
    order: str = ""  # Of the weights' loads. Empty if it is known not to matter.


@dataclass(frozen=True)
class Ticket:
    lease: Lease
    prompt: str  # A digest of all that the pages were computed from.
    tokens: int
    pages: list[list[int]]  # The block table of each KV group.
    # Of each rank, or one for all. There is none if the weights changed between the pages.
    fingerprints: list[Fingerprint]

    def sign(self, secret: bytes) -> str:
        fields = [self.lease, self.prompt, self.tokens, self.pages, self.fingerprints]
        body = base64.urlsafe_b64encode(json.dumps(fields, separators=(",", ":")).encode()).decode()
        return f"{_VERSION}.{_signature(secret, body)}.{body}"

    @staticmethod
    def verify(text: object, secret: bytes) -> "Ticket":
        """Takes whatever a client has sent. Nothing is decoded unless the signature is right."""
        if not isinstance(text, str) or not text.isascii() or text.count(".") != 2:
            raise Refused("kv_transfer_params has no ticket of a PeerlaneConnector")
        version, signature, body = text.split(".")
        if version != _VERSION:
            raise Refused("the ticket is from another release of peerlane")
        if not hmac.compare_digest(signature, _signature(secret, body)):
            raise Refused("the ticket was changed, or its prefiller has another secret")
        lease, prompt, tokens, pages, ranks = json.loads(base64.urlsafe_b64decode(body))
        return Ticket(Lease(*lease), prompt, tokens, pages, [Fingerprint(*it) for it in ranks])


def _signature(secret: bytes, body: str) -> str:
    # A key of its own, so that no signature can serve as a proof in the library's handshake.
    key = hmac.digest(secret, f"peerlane.vllm ticket {_VERSION}".encode(), "sha256")
    return hmac.digest(key, body.encode(), "sha256").hex()
