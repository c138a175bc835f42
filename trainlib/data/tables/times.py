"""Dates in the ways that tables hold them: as objects, as text, or as numbers such as 201312."""

import datetime
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainlib.data.tables.frames import factorize
from trainlib.data.tables.values import as_number

_CLOCK = re.compile(r"[ T,]+(\d{1,2})(:\d\d[\d:.]*) ?([AP]M)? ?(Z|UTC|[+-][\d:]+)?$", re.IGNORECASE)
_PLAIN_FORMATS = (
    "%Y %m %d",
    "%Y %m",
    "%m %Y",
    "%d %b %Y",
    "%b %d %Y",
    "%Y %b %d",
    "%b %Y",
    "%Y %b",
)
# A column is read in each of these ways, and is ambiguous if more than one suits all of it.
_READINGS = (
    (*_PLAIN_FORMATS, "%d %m %Y", "%d %m %y", "%d %b %y", "%b %y"),
    (*_PLAIN_FORMATS, "%m %d %Y", "%m %d %y", "%d %b %y", "%b %y"),
)
# By the number of digits. Six may be months or weeks.
_DIGIT_FORMATS = {
    4: ["%Y"],
    6: ["%Y%m", "%G%V"],
    8: ["%Y%m%d"],
    10: ["%Y%m%d%H"],
    12: ["%Y%m%d%H%M"],
    14: ["%Y%m%d%H%M%S"],
}
_YEARS = range(1800, 2200)  # Digits that begin otherwise are taken as a plain number.
_CLOCK_FORMATS = ("", " %H:%M", " %H:%M:%S", "T%H:%M", "T%H:%M:%S", "T%H:%M:%SZ")


def date_readings(values: NDArray[Any]) -> list[NDArray[np.datetime64]]:
    """Return the values as dates: none if they are not, and two if day and month may be swapped."""
    if values.dtype.kind == "M":
        return [values]
    if values.dtype.kind not in "iufOUT" or values.size == 0:
        return []
    inverse, items = factorize(values, "the column of dates")
    if isinstance(items[0], datetime.date) or hasattr(items[0], "start_time"):  # Or a `Period`.
        found = _read(items, [lambda item: getattr(item, "start_time", item)])
    elif (number := as_number(items[0])) is not None:
        formats = _DIGIT_FORMATS.get(len(str(int(number))), [])
        found = _read(items, [partial(_from_digits, form) for form in formats])[:1]
    else:
        found = _read(items, [partial(_from_text, formats) for formats in _READINGS])
    return [dates[inverse] for dates in found]


def _read(items: Sequence[Any], readers: Sequence[Callable[[Any], Any]]) -> list[NDArray[Any]]:
    """Return the different results of those readers that take every item."""
    found: list[NDArray[Any]] = []
    for read in readers:
        with suppress(ValueError):
            dates = np.array([_in_utc(read(item)) for item in items], "datetime64[us]")
            if not any(np.array_equal(dates, other) for other in found):
                found.append(dates)
    return found


def shown(time: Any) -> str:
    """Return a date or a number for a message, without the zeros of a midnight."""
    return str(np.datetime_as_string(time, "auto") if isinstance(time, np.datetime64) else time)


def lacks_century(text: str) -> bool:
    """Whether it would be a date, if its year of two digits had four."""
    whole, count = re.subn(r"\b(5\d|6[0-8])\s*$", r"19\1", text)
    return bool(count and date_readings(np.array([whole])))


def first_non_date(texts: NDArray[Any]) -> str:
    """Return the text that keeps a column from being read as dates, for an error."""
    odd = (text for text in np.unique(texts) if not date_readings(np.array([text])))
    return str(next(odd, texts[0]))


def ambiguity_error(label: str, values: NDArray[Any], readings: Sequence[Any]) -> ValueError:
    at = int(np.argmax(readings[0] != readings[1]))
    one, other = (each[at].astype("datetime64[D]") for each in readings)
    return ValueError(
        f"{label} holds {str(values[at])!r}, which may be {one} or {other}; convert it to dates "
        "first, as pandas.to_datetime(..., format=...) does"
    )


def spelled_like(
    stamps: Sequence[Any], read: NDArray[Any], times: NDArray[Any], are_local: Any
) -> list[Any] | None:
    """Return `times` as a column would hold them whose `stamps` were `read`, or None if it cannot.

    `are_local` tells, for all or for each, whether it is in the column's time zone and not in UTC.
    """
    last = stamps[-1]
    if times.dtype.kind in "iuf":
        is_whole = not isinstance(last, float) and not (times % 1).any()
        numbers: list[Any] = (times.astype(np.int64) if is_whole else times).tolist()
        return list(map(str, numbers)) if isinstance(last, str) else numbers
    dates = times.astype(f"{times.dtype.kind}8[us]").tolist()
    if hasattr(last, "start_time"):
        return [type(last)(each, last.freq) for each in dates]
    if isinstance(last, datetime.time):
        return None
    if zone := getattr(last, "tzinfo", None):
        zones = [zone if each else datetime.UTC for each in np.broadcast_to(are_local, len(dates))]
        return [_in_zone(a, b).astimezone(zone) for a, b in zip(dates, zones, strict=True)]
    if isinstance(last, datetime.datetime | datetime.timedelta):
        return list(dates)
    if isinstance(last, datetime.date):
        return [each.date() for each in dates]
    known = list(zip(read.astype("datetime64[us]").tolist(), map(str, stamps), strict=True))
    cases: list[Callable[[str], str]] = [str, str.upper, str.lower]
    for form, case in product(_written_formats(), cases):
        if all(case(_written(at, form)) == text.strip().removesuffix(".0") for at, text in known):
            return [type(last)(case(_written(each, form))) for each in dates]
    return None


def _written(date: datetime.datetime, form: str) -> str:
    return date.strftime(form.replace("%q", str((date.month + 2) // 3)))


def _written_formats() -> Iterator[str]:
    yield from (form for forms in _DIGIT_FORMATS.values() for form in forms)
    for form, mark in product(("%Y Q%q", "Q%q %Y", "%G W%V"), ("", *"-/. ")):
        yield form.replace(" ", mark)
    days = dict.fromkeys([*_READINGS[0], *_READINGS[1]])
    for day, mark, month, clock in product(days, "-/. ", ("%b", "%B"), _CLOCK_FORMATS):
        yield day.replace(" ", mark).replace("%b", month) + clock


def _in_zone(date: datetime.datetime, zone: Any) -> Any:
    # A zone of pytz, which pandas 2 uses, holds one offset until it is asked for a date's own.
    return zone.localize(date) if hasattr(zone, "localize") else date.replace(tzinfo=zone)


def _in_utc(date: Any) -> Any:
    if getattr(date, "tzinfo", None) is None:
        return date
    return date.astimezone(datetime.UTC).replace(tzinfo=None)


def _from_digits(form: str, value: Any) -> datetime.datetime:
    digits = str(value).strip().removesuffix(".0")
    is_week = form == "%G%V"  # A week alone is no date, so it is given its Monday.
    date = datetime.datetime.strptime(digits + "1" * is_week, form + "%u" * is_week)
    if date.strftime(form) != digits or date.year not in _YEARS:
        raise ValueError(digits)
    return date


def _from_text(formats: Sequence[str], value: Any) -> datetime.datetime:
    text = " ".join(str(value).split())
    with suppress(ValueError):
        return datetime.datetime.fromisoformat(text)
    if not (clock := _CLOCK.search(text)):
        return _day(text, formats)
    hour, rest, half, zone = clock.groups("")
    hours = int(hour) % 12 + 12 * (half.upper() == "PM") if half else int(hour)
    time = datetime.time.fromisoformat(f"{hours:02}{rest}{zone.upper().replace('UTC', 'Z')}")
    return datetime.datetime.combine(_day(text[: clock.start()], formats), time)


@lru_cache  # Parsing is slow, and a day comes once for each of its times.
def _day(text: str, formats: Sequence[str]) -> datetime.datetime:
    if quarter := re.fullmatch(r"(\d{4})\W?Q([1-4])|Q([1-4])\W?(\d{4})", text, re.IGNORECASE):
        year, number = quarter[1] or quarter[4], quarter[2] or quarter[3]
        return datetime.datetime(int(year), 3 * int(number) - 2, 1)
    # A month's name is cut to three letters, and any marks between the parts become a space.
    words = " ".join(re.findall(r"\d+|[A-Za-z]+", re.sub(r"([A-Za-z]{3})[a-z]*", r"\1", text)))
    for form in formats:
        with suppress(ValueError):
            date = datetime.datetime.strptime(words, form)
            if "%y" not in form or not 2050 <= date.year <= 2068:  # These may be 1950 to 1968.
                return date
    raise ValueError(text)
