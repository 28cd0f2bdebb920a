"""A short soak, and proof that its checks can fail."""

from unittest import mock

import soak
from serving import NodeCase


class Soak(NodeCase):
    def test_nodes_stay_flat_through_kills_and_restarts(self):
        soak.soak(seconds=6, share=2)

    def test_a_wrong_byte_is_noticed(self):
        post = soak.Client.post

        def spoil(client, name, *fields, raw=b""):
            return post(client, name, *fields, raw=raw and raw[:-1] + bytes([raw[-1] ^ 1]))

        with mock.patch("soak.Client.post", spoil), self.assertRaisesRegex(soak.Broken, "wrong"):
            soak.soak(seconds=0, share=2)

    def test_each_kind_of_growth_is_noticed(self):
        node = self.start()
        client, watch = self.connect(node.url), soak.Watch("node", node)
        leaks = {
            "descriptors": lambda: self.connect(node.url),
            "threads": lambda: self.connect(node.url),
            "shared": lambda: client.call("fill", client.allocate(0, 32 * soak.MIB), b"x"),
            "memory": lambda: [
                client.wait(client.message("send", 1, data=b"x" * soak.MIB)) for _ in range(32)
            ],
        }
        for kind, leak in leaks.items():
            watch.learn()
            self.assertNotIn(kind, watch.grown())
            leak()
            self.eventually(lambda kind=kind: kind in watch.grown())
        with mock.patch("soak.PATIENCE", 0), self.assertRaisesRegex(soak.Broken, "has grown"):
            watch.check()
