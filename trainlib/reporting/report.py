"""A result that prints as a table, in a terminal and in a notebook."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from trainlib.utils.text import html_element, html_table, printable, table


class Report(ABC):
    """A table with a row of headings, and some sentences below it."""

    @abstractmethod
    def _rows(self) -> Sequence[Sequence[object]]: ...

    @abstractmethod
    def _remarks(self) -> Sequence[str]: ...

    def __repr__(self) -> str:
        return "\n".join([table(self._rows()), "", *map(printable, self._remarks())]).rstrip()

    def _repr_html_(self) -> str:
        return html_table(self._rows()) + "".join(
            html_element("p", each) for each in self._remarks()
        )
