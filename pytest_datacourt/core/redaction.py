"""How a record type declares what the `redact` setting does to its fields.

A field declares its rule in its annotation: `label: Annotated[str, Redaction.LABEL]`. The rule applies to
every string in the field, at any depth, but a nested record follows its own rules. A field without a rule
is hidden if it holds text, and kept if it holds only numbers, dates and enum members.
`reports.redaction` applies the rules.
"""

from collections.abc import Callable, Mapping
from enum import Enum, auto
from functools import cache
from inspect import get_annotations, isfunction
from typing import Any

from msgspec import Struct


class Redaction(Enum):
    KEEP = auto()  # column names, hashes, the package's own text, and text from contracts and reviewers
    HIDE = auto()  # becomes "(hidden)"
    CLEAR = auto()  # becomes an empty string, tuple or dict, or None
    ID = auto()  # becomes "id-3"
    LABEL = auto()  # becomes "class-3" if labels are directory names or ids
    LABEL_LIST = auto()  # labels joined by ", "
    PARTITION = auto()  # a split or a fold; becomes "partition-3" unless its name is conventional
    MESSAGE = auto()  # free text; see `redact_message`
    METRIC_VALUE = auto()  # kept if it is a level, a hash or a public partition name
    OPTION = auto()  # a command-line option; the value of --image-root is hidden
    FILE = auto()  # becomes the manifest's name unless `is_public_file`
    LINE = auto()  # cleared unless the record's `file` is public
    ROW_NAME = auto()  # becomes "row-12", from the record's first row
    TIME = auto()  # becomes the seconds since the first burst


class MappingRedaction(Struct, frozen=True):
    """Separate rules for the keys and the values of a mapping."""

    keys: Redaction
    values: "Redaction | MappingRedaction"


# A function selects the redaction from the other fields of the record that it is given.
FieldRule = Redaction | MappingRedaction | Callable[[Any], Redaction]


@cache
def get_field_rules(record_type: type) -> Mapping[str, FieldRule]:
    """Return the rule of each field of `record_type` that declares one, including inherited fields."""
    return {
        field_name: metadata
        for base_type in reversed(record_type.__mro__)
        for field_name, annotation in get_annotations(base_type).items()
        for metadata in getattr(annotation, "__metadata__", ())
        if isinstance(metadata, Redaction | MappingRedaction) or isfunction(metadata)
    }
