"""A spreadsheet cell's value as the text that its number format shows. openpyxl does not render formats."""

import re
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from typing import Any

from openpyxl.utils.escape import unescape

NUMBER_FORMAT = re.compile(r"(?P<before>[^0#?]*)(?P<whole>[0#,]*[0#])(?:\.(?P<decimals>[0#]+))?(?P<after>[^0#?]*)")
DATE_TOKEN = re.compile(r'"[^"]*"|\\.|AM/PM|y+|m+|d+|h+|s+|.', re.IGNORECASE)
# Excel shows these in each reader's own order of day and month, so no one spelling is the right one.
LOCAL_DATE_FORMATS = {"mm-dd-yy": "yyyy-mm-dd", "m/d/yy h:mm": "yyyy-mm-dd hh:mm", "General": "yyyy-mm-dd"}
DATE_CODES = {"yy": "%y", "yyyy": "%Y", "mmm": "%b", "mmmm": "%B", "ddd": "%a", "dddd": "%A", "am/pm": "%p"}
HALF_UP = Context(prec=400, rounding=ROUND_HALF_UP)


def cell_text(value: Any, number_format: str) -> str:
    match value:
        case None:
            return ""
        case bool():
            return str(value).upper()
        case int() | float():
            return number_text(value, number_format)
        case datetime():
            return date_text(value, number_format)
        case date():
            return date_text(datetime.combine(value, time()), number_format)
        case time():
            return date_text(datetime.combine(date(1900, 1, 1), value), number_format)
        case timedelta():
            minutes, seconds = divmod(round(value.total_seconds()), 60)
            return f"{minutes // 60}:{minutes % 60:02}" + (f":{seconds:02}" if "s" in number_format else "")
    # Excel stores a carriage return as this escape, and openpyxl leaves it in.
    return re.sub(r"\r\n?", "\n", re.sub("_x00[01][0-9A-F]_", lambda escape: unescape(escape[0]), str(value)))


def number_text(value: float, number_format: str) -> str:
    plain = str(value) if isinstance(value, int) else f"{value:.15g}"  # Excel keeps 15 digits.
    sections = number_format.split(";")
    has_own_sign = value < 0 and len(sections) > 1
    parts = NUMBER_FORMAT.fullmatch(without_layout(sections[1 if has_own_sign else 0]))
    if not parts:
        return plain
    before = re.sub(r'["\\]', "", parts["before"])
    after = re.sub(r'["\\]', "", parts["after"])
    number = abs(Decimal(plain)) * (100 if "%" in before + after else 1)
    decimals = parts["decimals"] or ""
    rounded = number.quantize(Decimal(1).scaleb(-len(decimals)), context=HALF_UP)
    whole, _, fraction = format(rounded, ",f" if "," in parts["whole"] else "f").partition(".")
    fraction = fraction.rstrip("0").ljust(decimals.count("0"), "0")
    digits = whole.zfill(parts["whole"].count("0")) + (f".{fraction}" if fraction else "")
    # A section for negative numbers may mark them by colour alone, which text cannot show.
    sign = "-" if value < 0 and not (has_own_sign and re.search("[-(]", before + after)) else ""
    return f"{sign}{before}{digits}{after}".strip()


def without_layout(section: str) -> str:
    """Drops colours, locales and padding, and keeps the currency of `[$€-407]`."""
    return re.sub(r"\[\$([^\]-]*)[^\]]*\]|\[[^\]]*\]|[_*].", lambda code: code[1] or "", section)


def date_text(moment: datetime, number_format: str) -> str:
    pattern = without_layout(LOCAL_DATE_FORMATS.get(number_format, number_format).split(";")[0])
    tokens = DATE_TOKEN.findall(pattern)
    hour = (moment.hour % 12 or 12) if "am/pm" in pattern.lower() else moment.hour
    numbers = {"d": moment.day, "m": moment.month, "h": hour, "s": moment.second}
    shown = []
    previous_unit = ""
    for index, token in enumerate(tokens):
        code = token.lower()
        unit = code[0]
        if code in DATE_CODES:
            shown.append(moment.strftime(DATE_CODES[code]))
        elif unit in numbers:
            # `m` is the minute after an hour or before a second, and otherwise the month.
            is_minute = unit == "m" and (previous_unit == "h" or "".join(tokens[index + 1 :]).lower().startswith(":s"))
            shown.append(str(moment.minute if is_minute else numbers[unit]).zfill(len(code)))
            previous_unit = unit
        else:
            shown.append(token.strip('"').removeprefix("\\"))
    return "".join(shown)
