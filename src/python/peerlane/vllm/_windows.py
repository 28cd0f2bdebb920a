"""Keeps the pages that a prompt's last token pushes out of an attention window.

A decoder computes that token again, so it needs the window from before it. vLLM frees those pages
before it tells the connector that the request has finished, so they get a reference earlier.
"""

from collections.abc import Sequence
from typing import Any


class WindowEdges:
    def __init__(self, cache_manager: Any) -> None:
        self._manager = cache_manager
        self._kept: dict[str, list[tuple[int, int, Any]]] = {}  # Group, place in its table, page.

    def keep(self, request: str, prompt_tokens: int) -> None:
        """Call it when the step that computes the last token has been scheduled."""
        self.free(request)
        tables, kept = self._manager.get_blocks(request).blocks, []
        for group, manager in enumerate(self._manager.coordinator.single_type_managers):
            first, end = (
                manager.get_num_skipped_tokens(tokens) // manager.block_size
                for tokens in (prompt_tokens - 1, prompt_tokens)
            )
            pages = enumerate(tables[group][first:end], first)
            kept += [(group, place, page) for place, page in pages if not page.is_null]
        if kept:
            self._manager.block_pool.touch([page for _, _, page in kept])
            self._kept[request] = kept

    def completed(self, request: str, tables: Sequence[Sequence[int]]) -> list[list[int]]:
        """The request's block tables, with the kept pages back in their places."""
        whole = [list(table) for table in tables]
        for group, place, page in self._kept.get(request, ()):
            whole[group][place] = page.block_id
        return whole

    def free(self, request: str) -> None:
        if kept := self._kept.pop(request, None):
            self._manager.block_pool.free_blocks([page for _, _, page in kept])
