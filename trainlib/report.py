"""A result that prints as a table, in a terminal and in a notebook."""

import html
from abc import ABC, abstractmethod
from collections.abc import Sequence

from trainlib.callbacks.text import printable, table


class Report(ABC):
    """A table with a row of headings, and some sentences below it."""

    @abstractmethod
    def _rows(self) -> Sequence[Sequence[object]]: ...

    @abstractmethod
    def _remarks(self) -> Sequence[str]: ...

    def __repr__(self) -> str:
        return "\n".join([table(self._rows()), "", *map(printable, self._remarks())]).rstrip()

    def _repr_html_(self) -> str:
        def tagged(tag: str, text: object) -> str:
            return f'<{tag} style="text-align: left">{html.escape(printable(text))}</{tag}>'

        rows = [
            "".join(tagged("td" if number else "th", cell) for cell in row)
            for number, row in enumerate(self._rows())
        ]
        remarks = "".join(tagged("p", each) for each in self._remarks())
        return f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>{remarks}"
