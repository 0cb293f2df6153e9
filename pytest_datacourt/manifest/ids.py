"""Normalize group ids: merge the spellings of one id, and treat placeholders as missing."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from decimal import Decimal

from pytest_datacourt.core.columns import get_distinct_values
from pytest_datacourt.manifest.table import PLACEHOLDERS, replace_values

# Written by de-identification tools. Like the other placeholders, these are normalized as by `_compute_keys`.
_ANONYMIZED = frozenset(
    {"anon", "anonym", "anonymous", "anonymized", "anonymised", "anonymouspatient", "anonymizedpatient"}
    | {"deidentified", "de-identified", "redacted", "removed"}
)
_ID_PLACEHOLDERS = frozenset(
    {text.replace(" ", "") for text in PLACEHOLDERS}
    | {"noid", "notapplicable", "notknown", "notprovided", "notrecorded", "notspecified", "unidentified"}
    | _ANONYMIZED
)
# Placeholders too, unless another id of the column has the same form: initials, or a negative number.
_FORM_BY_AMBIGUOUS_KEY = {
    "na": re.compile("[a-z]{2}"),
    "unk": re.compile("[a-z]{3}"),
    "-1": re.compile(r"-\d+"),
}

_PLAIN_ID = re.compile(r"[\w/:-]+", re.ASCII)
_DIGITS_TO_ZERO = str.maketrans("123456789", "0" * 9)
_NON_ASCII = re.compile(r"[^\x00-\x7f]")
_WHITESPACE = re.compile(r"[^\S\n]+")
_NUMBER_LINE = re.compile(r"^['+-]?\d[\d.,'e+]*$", re.MULTILINE | re.ASCII)
_SCIENTIFIC = re.compile(r"\d(?:[.,](?P<fraction>\d+))?(?P<mark>[eE])\+(?P<exponent>\d\d?)", re.ASCII)
_ZERO_FRACTION = re.compile(r"(-?\d+)[.,]0*")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}([.,'])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]0+)?")
# The literal comes first, so that the search can skip to it. Zeros after a decimal point are significant.
_LEADING_ZEROS = re.compile(r"0(?<!\d0)(?<!\d[.,]0)0*(?=\d)")
_HEXADECIMAL = re.compile(r"[a-f]*\d+(?:[a-f]+\d+)+[a-f]*")
_SPACED_DIGITS = re.compile(r"\d\s+\d")
# Below these exponents, scientific notation is how a round number is written exactly (R's 1e+05).
_MIN_TRUNCATED_EXPONENT = {"E": 6, "e": 11}


def normalize_ids(cells: Sequence[str], *, exact: bool) -> Sequence[str]:
    """Return each cell's canonical id, or "" for a blank, a placeholder or a truncated number.

    The canonical id is the shortest spelling in `cells`, trimmed and in NFC. With `exact`, spellings
    that still differ in that form are different ids.
    """
    spellings = list(get_distinct_values(cells))
    text = "\0".join(spellings)
    if _has_fixed_format(spellings, text):
        return cells
    keys = _compute_keys(spellings)
    unique_keys = set(keys)
    is_trimmed = text.isascii() and text.split(maxsplit=1) == [text]
    changes = {} if is_trimmed else {cell: _trim_id(cell) for cell in spellings}
    if not exact and len(unique_keys) < len(keys):
        for variants in _iter_variant_sets(spellings, keys):
            canonical_id = min(map(_trim_id, variants), key=lambda spelling: (len(spelling), spelling))
            changes |= dict.fromkeys(variants, canonical_id)
    if placeholders := _find_placeholders(unique_keys):
        changes |= {cell: "" for cell, key in zip(spellings, keys, strict=True) if key in placeholders}
    if not exact and "+" in text:
        changes |= dict.fromkeys(filter(is_truncated_number, spellings), "")
    return replace_values(cells, changes)


def compute_id_keys(ids: Sequence[str]) -> list[str]:
    """Return a key for each canonical id that stays the same when every cell of the id is respelled."""
    keys = _compute_keys(ids) if ids else []
    return ["\0".join([key, *_get_digit_signature(id_)]) for id_, key in zip(ids, keys, strict=True)]


def is_truncated_number(cell: str) -> bool:
    """Return whether `cell` is a long number whose last digits were rounded away, as in 1.23457E+11."""
    match = _SCIENTIFIC.fullmatch(cell.strip())
    if match is None:
        return False
    exponent = int(match["exponent"])
    return exponent >= _MIN_TRUNCATED_EXPONENT[match["mark"]] and len(match["fraction"] or "") < exponent


def is_anonymized(cells: Sequence[str]) -> bool:
    """Return whether every cell is a de-identification placeholder."""
    return all(cell.strip().casefold() in _ANONYMIZED for cell in get_distinct_values(cells))


def _has_fixed_format(spellings: Sequence[str], joined_text: str) -> bool:
    """Return whether `spellings` differ only in digits at fixed positions, so that all keys differ."""
    if len(spellings) < 2 or not _PLAIN_ID.fullmatch(spellings[0]):
        return False
    template = spellings[0].translate(_DIGITS_TO_ZERO)
    return joined_text.translate(_DIGITS_TO_ZERO) == "\0".join([template] * len(spellings))


def _find_placeholders(keys: set[str]) -> set[str]:
    """Return the `keys` of one column that denote a missing id."""
    placeholders = keys & _ID_PLACEHOLDERS
    for ambiguous_key, form in _FORM_BY_AMBIGUOUS_KEY.items():
        if ambiguous_key in keys and not any(map(form.fullmatch, keys - placeholders - {ambiguous_key})):
            placeholders.add(ambiguous_key)
    return placeholders


def _trim_id(cell: str) -> str:
    return unicodedata.normalize("NFC", cell.strip())


def _compute_keys(spellings: Sequence[str]) -> list[str]:
    """Return a key for each spelling, without case, spacing, leading zeros and number format.

    Each step runs once over the joined text, since a column may hold a million distinct ids.
    """
    text = "\n".join(spellings)
    if text.count("\n") >= len(spellings):
        text = "\n".join(spelling.replace("\n", " ") for spelling in spellings)
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text)
        characters = set(_NON_ASCII.findall(text))
        text = text.translate({ord(character): _fold_character(character) for character in characters})
    text = text.casefold()
    if any(character in text for character in " \t\r\v\f"):
        text = _WHITESPACE.sub("", text)
    if any(mark in text for mark in ".,'+"):
        text = _normalize_numbers(text)
    return _LEADING_ZEROS.sub("", text).split("\n")


def _fold_character(character: str) -> str:
    """Map a non-ASCII dash, digit or apostrophe to ASCII, and an invisible character to an empty string."""
    category = unicodedata.category(character)
    if category == "Cf" or character.isspace():  # Cf: zero-width and directional characters
        return ""
    if category == "Pd" or character == "\N{MINUS SIGN}":
        return "-"
    if category == "Nd":
        return str(unicodedata.decimal(character))
    return "'" if character == "\N{RIGHT SINGLE QUOTATION MARK}" else character


def _normalize_numbers(text: str) -> str:
    """Rewrite each line of `text` that is a formatted number as plain digits."""
    numbers = set(_NUMBER_LINE.findall(text))
    # 12.000 is 12, unless the column has 12000 or uses the same mark in a number such as 1.234.
    grouping_marks = {
        match[1]
        for match in map(_THOUSANDS.fullmatch, numbers)
        if match and not _ZERO_FRACTION.fullmatch(match[0])
    }

    def normalize_number(line: re.Match[str]) -> str:
        number = line[0].lstrip("'+")  # a spreadsheet marks a text cell with an apostrophe
        if _SCIENTIFIC.fullmatch(number):
            number = f"{Decimal(number.replace(',', '.')):f}"
            integer = _ZERO_FRACTION.fullmatch(number)
            return integer[1] if integer else number
        zero_fraction = _ZERO_FRACTION.fullmatch(number)
        if thousands := _THOUSANDS.fullmatch(number):
            digits = re.split("[.,]", number.replace(thousands[1], ""))[0]
            if not zero_fraction or thousands[1] in grouping_marks or digits in numbers:
                return digits
        return zero_fraction[1] if zero_fraction else number.replace(",", ".")

    return _NUMBER_LINE.sub(normalize_number, text)


def _iter_variant_sets(spellings: Sequence[str], keys: Sequence[str]) -> Iterator[Collection[str]]:
    """Yield each set of two or more spellings of one id."""
    spellings_by_key = defaultdict(list)
    for spelling, key in zip(spellings, keys, strict=True):
        spellings_by_key[key].append(spelling)
    for candidates in spellings_by_key.values():
        if len(candidates) == 1:
            continue
        signatures = list(map(_get_digit_signature, candidates))
        if len(set(signatures) - {()}) < 2:
            yield candidates
            continue
        spellings_by_signature = defaultdict(list)
        for spelling, signature in zip(candidates, signatures, strict=True):
            spellings_by_signature[signature].append(spelling)
        yield from spellings_by_signature.values()


def _get_digit_signature(spelling: str) -> tuple[str, ...]:
    """Return the digit runs of an id in which they are significant, and () for any other id.

    Equal keys are a coincidence for the hashes a01b2 and a1b02, and for the compound ids "1 11" and "11 1".
    """
    text = spelling.strip().casefold()
    if _HEXADECIMAL.fullmatch(text):
        return tuple(re.findall(r"\d+", text))
    if _SPACED_DIGITS.search(text):
        return tuple(run.lstrip("0") for run in re.findall(r"\d+", text))
    return ()
