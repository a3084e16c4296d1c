"""Tables as they are written on the command line."""

import re
from decimal import Decimal

from ssdtable.errors import InvalidValueError
from ssdtable.store.table import Table

_ROWS = r"any|-?\d[\d_]{0,29}|\d{1,3}(?:,\d{3}){1,6}|\d{1,9}(?:\.\d{1,9})?e\d{1,2}"
_SPEC = re.compile(
    rf"(?P<name>.+?):\s*(?P<rows>{_ROWS})\s*[x\N{{MULTIPLICATION SIGN}}]\s*(?P<dim>-?\d{{1,20}})"
    r"\s*(?::\s*(?P<dtype>\w+)\s*)?",
    re.IGNORECASE | re.ASCII,
)


def parse_table(spec: str) -> Table:
    match = _SPEC.fullmatch(spec)
    if not match:
        raise InvalidValueError(
            f"--table {spec!r} is not NAME:ROWSxDIM[:DTYPE], as in items:1000000x128:float16"
        )
    rows = None if match["rows"].lower() == "any" else Decimal(re.sub("[,_]", "", match["rows"]))
    if rows is not None and rows != int(rows):
        raise InvalidValueError(f"--table {spec!r} has {rows} rows, which is not a whole number")
    dtype = (match["dtype"] or "float32").lower()
    return Table(match["name"], None if rows is None else int(rows), int(match["dim"]), dtype)
