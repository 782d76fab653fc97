"""Numbers as people write them: 1.5e9, 1,500,000,000 or 1.5B."""

import re
from decimal import Decimal

POWERS = {"": 0, "k": 3, "K": 3, "M": 6, "B": 9, "G": 9, "T": 12}


def reading(text: str, mark: str = ".") -> Decimal | None:
    """`mark` is the decimal mark, and the other of the two may part thousands."""
    thousands = rf"[{',' if mark == '.' else '.'}\s_'’]"
    digits = rf"(?:[1-9]\d{{0,2}}(?:{thousands}\d{{3}})+|\d*)(?:[{mark}]\d*)?"
    match = re.fullmatch(rf"([+-]?{digits}(?:[eE][+-]?\d+)?)\s*([{''.join(POWERS)}]?)", text)
    if not match:
        return None
    try:
        return Decimal(re.sub(thousands, "", match[1]).replace(mark, ".")) * 10 ** POWERS[match[2]]
    except ArithmeticError:
        return None


def number(text: str) -> float:
    """A setting, whose decimal mark is the point."""
    if text.count(",") == 1:
        raise ValueError(f"the comma in {text!r} could mark decimals or thousands")
    found = _setting(text)
    return float(text if found is None else found)


def whole_number(text: str) -> int:
    if re.fullmatch(r"\s*[1-9]\d{0,2}\.000\s*", text):
        raise ValueError(f"the point in {text!r} could mark decimals or thousands")
    found = _setting(text)
    if found is None or abs(found) >= 10**30 or found != int(found):
        raise ValueError(f"{text!r} is not a whole number")
    return int(found)


def _setting(text: str) -> Decimal | None:
    plain = re.sub(r"(?<=\d)_(?=\d)", "", text).strip().upper()
    return None if re.search(r",.*[A-Z]", plain) else reading(plain)  # 100,200M is likely a list
