"""How old a prefiller's pages are. Its scheduler keeps this.

A prefill may span an update of the weights, and the prefix cache outlives one. So each page has
an *origin*: the first step that computed anything that went into it.
"""

from collections.abc import Sequence

import numpy as np

from ._pages import NO_PAGE

Tables = Sequence[Sequence[int]]  # The block table of each KV group.


class Origins:
    def __init__(self, pages: int, page_tokens: Sequence[int]) -> None:
        self._page_tokens = page_tokens
        self._of_page = np.zeros(pages, np.int64)
        self._of_request: dict[str, int] = {}

    def admit(self, request: str, tables: Tables, cached_tokens: int, step: int) -> None:
        """The request starts or resumes, and the prefix cache has given it that many tokens."""
        cached, fresh = [], []
        for size, table in zip(self._page_tokens, tables, strict=True):
            cached += [page for page in table[: cached_tokens // size] if page != NO_PAGE]
            fresh.append(table[cached_tokens // size :])
        self._of_request[request] = int(self._of_page[cached].min(initial=step))
        self.extend(request, fresh)

    def extend(self, request: str, tables: Tables) -> None:
        """The request has got these pages to fill."""
        for pages in tables:
            self._of_page[list(pages)] = self._of_request.get(request, 0)

    def end(self, request: str) -> int:
        """The origin of the request's pages."""
        return self._of_request.pop(request, 0)
