"""Text for people: safe in a terminal or a page, and laid out to fit."""

import html
from collections.abc import Iterable, Sequence

from trainlib.utils.redaction import escaped, redacted_text


def printable(text: object) -> str:
    """With secrets hidden, and control characters spelt out so that none drives the terminal."""
    return escaped(redacted_text(str(text)))


def clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"


def byte_count(count: float) -> str:
    units = ["B", "KiB", "MiB", "GiB", "TiB"]
    while count >= 1000 and units[1:]:
        count, units = count / 1024, units[1:]
    return f"{count:.3g} {units[0]}"


def wrapped(parts: Iterable[str], width: int) -> str:
    """Parts side by side, broken between parts and never inside one."""
    lines: list[str] = []
    for part in map(printable, parts):
        if lines and len(lines[-1]) + len(part) + 2 <= width:
            lines[-1] += f"  {part}"
        else:
            lines.append(f"  {part}" if lines else part)
    return "\n".join(lines)


def table(rows: Sequence[Sequence[object]]) -> str:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def fitted_table(rows: Sequence[Sequence[str]], width: int, keys: int = 1) -> str:
    """As many tables as it takes to keep within `width`. Each repeats the first `keys` columns."""

    def shortened(text: str) -> str:
        text, half = printable(text), max(8, width // 5)
        return text if len(text) <= 2 * half + 3 else f"{text[:half]}...{text[-half:]}"

    columns = [list(map(shortened, column)) for column in zip(*rows, strict=True)]
    blocks = [columns[:keys]]
    for column in columns[keys:]:
        needed = sum(max(map(len, each)) + 2 for each in (*blocks[-1], column)) - 2
        if needed > width and len(blocks[-1]) > keys:
            blocks.append(columns[:keys])
        blocks[-1].append(column)
    return "\n\n".join(table(list(zip(*block, strict=True))) for block in blocks)


def html_table(rows: Sequence[Sequence[object]], bold: int | None = None) -> str:
    """The first row has the headings. `bold` is the position of a row that stands out."""
    lines = []
    for number, row in enumerate(rows):
        cells = "".join(html_element("td" if number else "th", cell) for cell in row)
        style = ' style="font-weight: bold"' if number == bold else ""
        lines.append(f"<tr{style}>{cells}</tr>")
    return f"<table>{''.join(lines)}</table>"


def html_element(tag: str, text: object) -> str:
    return f"<{tag}>{html.escape(printable(text))}</{tag}>"
