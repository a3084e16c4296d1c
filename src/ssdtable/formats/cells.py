"""What one cell of text may hold: an id, a number, a vector, a bag of ids or words."""

import re
from decimal import Decimal

from ssdtable.formats.text import INTEGER, NUMBER

# pandas writes integers as "7.0" once a column has had a gap, and savetxt with all of a double's
# digits. "007" is a token, and "1.2E+18" has been rounded.
ID = re.compile(r"-?(0|[1-9]\d{0,19})([.,]0+)?|-?\d\.\d{18}e\+(0\d|1[0-4])", re.A)
TOTAL = re.compile(r"((grand|sub) ?)?totals?:?|sum|summe|gesamt|average|mean", re.I)

_NULLS = {"", "na", "n/a", "#n/a", "null", "none"}
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}([., '])\d{3}(\1\d{3})*((?!\1)[.,]\d+)?", re.A)
# A number as a spreadsheet or an editor spoils it, or one end of a list that lacks its quotes.
_SPOILED = re.compile(
    r"[+-]?\d[\d.,' ]*\d|#[A-Z/0]+[!?]|\N{MINUS SIGN}\d[\d.,e+-]*"
    r"|\(\d+\.\d+\)|\d+\.\d+-|\[-?\d*\.[\de+-]+|-?\d*\.[\de+-]+\]",
    re.A,
)
_FRACTION = re.compile(r"(?<![\d.])\d+\.\d+(?![\d.])", re.A)
_AMOUNT = re.compile(r"\W{0,3}\d[\d.,]*\W{1,3}|\W{1,3}\d[\d.,]*")
_SEPARATORS = str.maketrans(",;|", "   ")
_BAG_ITEM = re.compile(r"(?=\D*\d)[\w-]+", re.A)


def integer_id(cell: str) -> int | None:
    number = Decimal(cell.replace(",", ".")) if ID.fullmatch(cell) else None
    return int(number) if number is not None and number == int(number) else None


def is_null(cell: str) -> bool:
    return cell.lower() in _NULLS


def is_number(cell: str) -> bool:
    return bool(NUMBER.fullmatch(cell))


def is_integer(cell: str) -> bool:
    return bool(INTEGER.fullmatch(cell))


def is_fraction(cell: str) -> bool:
    """Says whether it is written as one, which "7.0" is."""
    return is_number(cell) and not is_integer(cell)


def is_whole(number: str) -> bool:
    return is_integer(number) or float(number.replace(",", ".")).is_integer()


def is_text(cell: str) -> bool:
    return not (
        is_number(cell)
        or is_null(cell)
        or _SPOILED.fullmatch(cell)
        or is_list(cell)
        or is_joined(cell)
    )


def is_list(cell: str) -> bool:
    """Says whether it is numbers in brackets, as in "[0.1, 0.2]"."""
    return cell[:1] in ("[", "{") and all(map(is_number, items(cell)[:1] or [""]))


def is_joined(cell: str) -> bool:
    """Says whether it is several numbers, as in "0.1 0.2" or "4|17", and not "1,234.5"."""
    if cell[:1] in ("[", "{") or is_number(cell) or _THOUSANDS.fullmatch(cell):
        return False
    found = items(cell)
    return len(found) > 1 and all(map(is_number, found))


def is_mostly_fractions(cell: str) -> bool:
    """Says whether text seems to be a vector in some other form, as "tensor([0.1, 0.2])" is."""
    fractions = _FRACTION.findall(cell)
    return len(fractions) > 1 and 6 * sum(map(len, fractions)) > len(cell)


def is_amount(cell: str) -> bool:
    """Says whether it is a number with a sign of its unit, as in "$5" or "2.5%"."""
    return bool(_AMOUNT.fullmatch(cell))


def items(cell: str) -> list[str]:
    """Splits a vector or a list. One whose bracket is not closed has no items."""
    inner = cell.strip()
    if inner[:1] in ("[", "{", "("):
        inner = inner[1:-1].strip() if inner[0] + inner[-1] in ("[]", "{}", "()") else ""
    if "." not in inner and re.search(r"\d,\d", inner) and re.search(r"[\s;|]", inner):
        inner = inner.replace(",", ".")
    return inner.translate(_SEPARATORS).split()


def separator(text: str) -> str | None:
    """Returns what parts the ids of a bag. Beside bars or commas, a space may be part of an id."""
    return next((each for each in "|;," if each in text), None)


def bag(cell: str, between: str | None = None) -> list[str]:
    """Splits a bag of ids. `between` is its column's separator, which one id alone lacks."""
    cell = cell.strip()
    if cell[:1] + cell[-1:] in ("[]", "{}", "()"):
        cell = cell[1:-1]
    return list(filter(None, map(str.strip, cell.split(separator(cell) or between))))


def is_bag(cell: str) -> bool:
    """Says whether it is a list, or joins several ids such as "N4 N17" or "Drama|Comedy"."""
    if cell[:1] + cell[-1:] == "[]":
        return True
    found = bag(cell)
    if len(found) < 2 or is_number(cell):
        return False
    return all(map(_BAG_ITEM.fullmatch, found)) or ("|" in cell and " |" not in cell)
