"""Matching of column, key and split names regardless of letter case, spaces, dashes and underscores."""

import re
import unicodedata
from collections.abc import Collection

_SPELLINGS_BY_SPLIT = {
    "train": ("train", "training", "trn"),
    "validation": ("validation", "val", "valid", "validate", "validating", "dev"),
    "test": ("test", "testing", "tst"),
}
_CANONICAL_SPLIT_BY_SPELLING = {
    spelling + suffix: split
    for split, spellings in _SPELLINGS_BY_SPLIT.items()
    for spelling in spellings
    for suffix in ("", "set")
}
# Not canonical spellings: `eval` means test only in a dataset that has no test split.
EVAL_SPELLINGS = frozenset({"eval", "evaluation", "evalset", "evaluationset"})


def normalize_name(name: str) -> str:
    """Return `name` in NFKC form, case-folded, without separators and byte order marks."""
    return re.sub(r"[\s_\ufeff-]+", "", unicodedata.normalize("NFKC", name).casefold())


def match_column(name: str, columns: Collection[str]) -> str | None:
    """Return the column named exactly `name`, or else the only one with the same normalized name."""
    if name in columns:
        return name
    matches = [column for column in columns if normalize_name(column) == normalize_name(name)]
    return matches[0] if len(matches) == 1 else None


def get_canonical_split(name: str) -> str | None:
    """Return "train", "validation" or "test" if `name` is a spelling of one of them, or else None."""
    return _CANONICAL_SPLIT_BY_SPELLING.get(normalize_name(name))
