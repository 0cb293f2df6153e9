"""Redact records and messages. Every output is rendered from what this module returns.

A record is redacted by the rules that its fields declare (see `core.redaction`).

A message is a mix of string literals from this package and interpolated values. Only the literals are
known to be safe, so a redacted message is assembled from them, and everything else becomes `(hidden)`.
A new message therefore needs no declaration, and the text of a library or a plugin is never printed.
"""

import builtins
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from datetime import date
from enum import Enum
from functools import cache
from importlib.machinery import SourceFileLoader
from itertools import groupby
from numbers import Number
from pathlib import Path
from types import CodeType
from typing import Any, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from pytest_datacourt.config.loading import SETTINGS_FILE
from pytest_datacourt.config.settings import Settings
from pytest_datacourt.contracts.catalog import BUILTIN_METRICS
from pytest_datacourt.core.audit import Assessment, StageResults
from pytest_datacourt.core.files import format_path
from pytest_datacourt.core.findings import Finding, compute_fingerprint, get_result_or_none
from pytest_datacourt.core.redaction import MappingRedaction, Redaction, get_field_rules
from pytest_datacourt.errors import CrashError, DatacourtError, InputError
from pytest_datacourt.history.model import Suppressions
from pytest_datacourt.manifest.model import TEST, TRAIN, VALIDATION, Manifest
from pytest_datacourt.scoring.model import Breakdown, PartitionScore, Scores, Slicing

HIDDEN = "(hidden)"

# A shorter literal, or one without a space, could match part of a path or a cell by chance.
_MIN_PHRASE_LENGTH = 8
# A number alone may be an id. These are counts, percentages and suggested thresholds.
_COUNT_PATTERN = (
    r"(?:[\d,]+ of (?:the )?)?\d[\d,]* (?:row|image|file|column|cell|id|prediction)s?"
    r"|\d{1,3}%|(?<=: )[01](?:\.\d{1,4})?(?=[}`])"
)
_WORD_PATTERN = re.compile(r"[^\W_]+")
_CONVENTIONAL_WORDS = frozenset(
    """train training val valid validation dev test testing eval evaluation holdout set split data dataset
    labels manifest metadata annotations instances coco
    """.split()  # noqa: SIM905
)

Record = TypeVar("Record")
StructType = TypeVar("StructType", bound=Struct)
ResultsType = TypeVar("ResultsType", bound=StageResults)

REDACTION_NOTE = "File names, ids and images are left out (`redact`)."
UNREDACTED_HINT = "To see the hidden text, set `redact: false` in a local copy of the settings."

_NUMERIC_TYPES = frozenset({int, float, bool, type(None)})
_METRIC_LEVELS = frozenset(level for metric in BUILTIN_METRICS.values() for level in metric.levels)
_SHA256_PATTERN = re.compile(r"[0-9a-f]{64}")
# With more folds than this, or with higher numbers, a fold is probably a patient or a site.
_MAX_PUBLIC_FOLD = 20


def redact_message(message: str, public_terms: Iterable[str] = ()) -> str:
    """Keep the package's own phrases, counts and the whole words in `public_terms`, and hide the rest."""
    public_mask = [False] * len(message)
    for start, end in (*_find_phrases(message), *_find_terms(message, public_terms)):
        public_mask[start:end] = [True] * (end - start)
    parts, start = [], 0
    for is_public, run in groupby(public_mask):
        span = message[start : start + len(list(run))]
        parts.append(span if is_public else _hide_span(span))
        start += len(span)
    return "".join(parts)


def is_public_file(file: str, public_paths: Iterable[str]) -> bool:
    """Return whether `file` is YAML, or has only conventional words and those of `public_paths`.

    `data/train.csv` is public below the manifest `data`. The YOLO label file `data/labels/P17.txt` is not.
    """
    return file.lower().endswith((".yaml", ".yml")) or is_conventional_name(file, public_paths)


def is_conventional_name(name: str, public_names: Iterable[str] = ()) -> bool:
    """Return whether each word of `name` is common in split and table names, or is in `public_names`."""
    from pytest_datacourt.manifest.formats.registry import TABLE_SUFFIXES  # imports numpy

    public_words = _WORD_PATTERN.findall(" ".join([*public_names, *TABLE_SUFFIXES]).casefold())
    return _CONVENTIONAL_WORDS.union(public_words).issuperset(_WORD_PATTERN.findall(name.casefold()))


def _find_phrases(message: str) -> Iterator[tuple[int, int]]:
    """Yield the span of each package literal in `message`. Spans may overlap."""
    phrases_by_prefix = _index_phrases()
    for start in range(len(message)):
        for phrase in phrases_by_prefix.get(message[start : start + _MIN_PHRASE_LENGTH], ()):
            if message.startswith(phrase, start):
                yield start, start + len(phrase)


def _find_terms(message: str, public_terms: Iterable[str]) -> Iterator[tuple[int, int]]:
    """Yield the span of each count and public term that is not part of a longer word or of a path."""
    terms = [term for term in (*public_terms, *_list_builtin_terms()) if term and term in message]
    pattern = "|".join([*map(re.escape, sorted(terms, key=len, reverse=True)), _COUNT_PATTERN])
    return (match.span() for match in re.finditer(rf"(?<![\w/.-])(?:{pattern})(?![\w/-])", message))


def _hide_span(span: str) -> str:
    """Replace `span` with `(hidden)`, but keep the punctuation at its ends."""
    content = span.strip(" '\"`.,:;()[]{}")
    return span.replace(content, HIDDEN, 1) if content else span


@cache
def _list_builtin_terms() -> Sequence[str]:
    """Return the single words that a message needs to be actionable: setting, split and exception names."""
    settings = msgspec.to_builtins(Settings())
    nested_names = [name for value in settings.values() if isinstance(value, dict) for name in value]
    exception_names = [name for name in dir(builtins) if name.endswith("Error")]
    return [*settings, *nested_names, *exception_names, SETTINGS_FILE, TRAIN, VALIDATION, TEST]


@cache
def _index_phrases() -> Mapping[str, Sequence[str]]:
    """Map each prefix of `_MIN_PHRASE_LENGTH` characters to the package's string literals that have it."""
    module_codes = tuple(
        SourceFileLoader(path.stem, str(path)).get_code(path.stem)
        for path in Path(__file__).parents[1].rglob("*.py")
    )
    phrases_by_prefix = defaultdict(list)
    for literal in set(_iter_literals(module_codes)):
        if " " in literal and len(literal) >= _MIN_PHRASE_LENGTH:
            phrases_by_prefix[literal[:_MIN_PHRASE_LENGTH]].append(literal)
    return phrases_by_prefix


def _iter_literals(constant: object) -> Iterator[str]:
    """Yield the strings in a constant of compiled code, recursively."""
    if isinstance(constant, str):
        yield constant
    elif isinstance(constant, CodeType):
        yield from _iter_literals(constant.co_consts)
    elif isinstance(constant, tuple):
        for item in constant:
            yield from _iter_literals(item)


def format_row_alias(row: int) -> str:
    return f"row-{row + 1}"


def list_row_names(manifest: Manifest, *, redact: bool) -> Sequence[str]:
    """Return the path of each row, or its alias if `redact`. For outputs that are made without an audit."""
    return list(map(format_row_alias, range(len(manifest)))) if redact else manifest.paths


def redact_audit(results: ResultsType) -> ResultsType:
    """Return `results`, redacted if `results.settings.redact` is set."""
    if not results.settings.redact:
        return results
    holdout = get_result_or_none(results.holdout)
    time_origin = min((burst.start for burst in holdout.bursts), default=0.0) if holdout else 0.0
    redactor = _Redactor(results.settings, results.manifest, time_origin)
    # The settings are kept, because outputs show their digest. audit.json redacts the copy that it contains.
    overrides: dict[str, Any] = {
        "settings": results.settings,
        "manifest": redactor.redact_manifest(results.manifest),
    }
    if not isinstance(results, Assessment):
        return redactor.redact_fields(results, overrides)
    # The suppressions are redacted last, because they refer to the redacted findings.
    redacted_results = redactor.redact_fields(replace(results, suppressions=Suppressions()), overrides)
    return replace(redacted_results, suppressions=redactor.redact_suppressions(results.suppressions))


def redact_record(
    record: Record, settings: Settings, manifest: Manifest | None = None, rule: Redaction = Redaction.HIDE
) -> Record:
    """Redact a result that is not part of an audit, if `settings.redact` is set.

    Labels and partitions get the aliases that an audit of `manifest` has. Without it, labels are hidden.
    `rule` applies to the strings in `record` that are not inside a record type.
    """
    if not settings.redact:
        return record
    redacted_record: Record = _Redactor(settings, manifest).redact_value(record, rule)
    return redacted_record


def redact_scores(scores: Scores, results: StageResults, column_names: Sequence[str]) -> Scores:
    """Redact `scores`, whose slices by `column_names` are named after manifest cells."""
    if not results.settings.redact:
        return scores
    redactor, columns = _Redactor(results.settings, results.manifest), results.manifest.columns
    rule_by_role_column = {columns.label: Redaction.LABEL, columns.split: Redaction.PARTITION}
    rule_by_slicing = {"class": Redaction.LABEL}
    rule_by_slicing |= {name: rule_by_role_column.get(name, Redaction.ID) for name in column_names}

    def redact_name(breakdown: Breakdown, rule: Redaction) -> Breakdown:
        return replace(breakdown, name=redactor.redact_value(breakdown.name, rule))

    def redact_slicing(slicing: Slicing) -> Slicing:
        rule = rule_by_slicing.get(slicing.by, Redaction.KEEP)  # any other slicing is by a capture condition
        return replace(slicing, slices=tuple(redact_name(breakdown, rule) for breakdown in slicing.slices))

    def redact_partition_score(score: PartitionScore) -> PartitionScore:
        slicings = tuple(map(redact_slicing, score.slicings))
        return replace(score, overall=redact_name(score.overall, Redaction.PARTITION), slicings=slicings)

    notes = redactor.redact_value(scores.notes, Redaction.MESSAGE)
    return replace(scores, sides=tuple(map(redact_partition_score, scores.sides)), notes=notes)


def redact_error(error: DatacourtError, public_paths: Sequence[str]) -> DatacourtError:
    """Return a copy of `error` that keeps its type and line number, and its file if that is public."""
    if isinstance(error, CrashError):
        return CrashError(error.summary, f"{HIDDEN}. {UNREDACTED_HINT}")
    if not isinstance(error, InputError):
        return DatacourtError(_add_hint(redact_message(str(error), public_paths)))
    file = error.file if is_public_file(error.file, public_paths) else HIDDEN
    problem = redact_message(error.problem, public_paths)
    return InputError(_add_hint(problem, is_file_hidden=file == HIDDEN), file, error.line)


def _add_hint(message: str, *, is_file_hidden: bool = False) -> str:
    return f"{message.rstrip('. ')}. {UNREDACTED_HINT}" if is_file_hidden or HIDDEN in message else message


def _has_private_labels(manifest: Manifest) -> bool:
    """Return whether the labels are ids, or were taken from the paths, as in a directory tree."""
    if manifest.columns.label in (*manifest.groups, *manifest.derived):
        return True
    rows = zip(manifest.labels or (), manifest.paths, manifest.lines, strict=False)
    return any(label and not line and label in path for label, path, line in rows)


def _clear_value(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {}
    return value[:0] if isinstance(value, str | tuple) else None


class _Aliases(dict[str, str]):
    """Numbers values in order of first lookup. A hash is not safe: a patient number can be brute-forced."""

    def __init__(self, prefix: str) -> None:
        super().__init__({"": ""})
        self._prefix = prefix

    def __missing__(self, value: str) -> str:
        self[value] = f"{self._prefix}-{len(self)}"
        return self[value]


class _Redactor:
    """Redacts the records of one run, so that equal values get equal aliases.

    `time_origin` is the time, in seconds since the Unix epoch, that `Redaction.TIME` maps to 0.
    """

    def __init__(self, settings: Settings, manifest: Manifest | None, time_origin: float = 0.0) -> None:
        self._manifest = manifest
        self._time_origin = time_origin
        self._public_paths = [manifest.name] if manifest else []
        self._public_terms = {
            *settings.splits,
            *settings.references,
            settings.base or "",
            *self._public_paths,
        }
        self._id_aliases = _Aliases("id")
        self._label_aliases = _Aliases("class")
        self._partition_aliases = _Aliases("partition")
        self._has_private_labels = manifest is None or _has_private_labels(manifest)
        self._text_cache: dict[tuple[Redaction, str], str] = {}
        # Each record and its redacted copy, by `id(record)`. Records that are shared stay shared.
        self._record_pairs: dict[int, tuple[Struct, Struct]] = {}
        if manifest:
            self._index_manifest(manifest)

    def _index_manifest(self, manifest: Manifest) -> None:
        """Assign the aliases that must be equal in every command: those of labels and partitions."""
        self._public_terms |= {*manifest.table, *manifest.groups}
        if self._has_private_labels:
            self.redact_value(sorted(set(manifest.labels or ())), Redaction.LABEL)
        self._public_terms |= set(filter(is_conventional_name, manifest.split_order))
        self.redact_value([*manifest.split_order, *sorted(set(manifest.folds or ()))], Redaction.PARTITION)

    def redact_value(self, value: Any, rule: Redaction | MappingRedaction) -> Any:
        """Apply `rule` to `value`, recursively. A value of an unknown type is hidden."""
        if rule is Redaction.CLEAR:
            return _clear_value(value)
        if rule is Redaction.TIME:
            return value - self._time_origin
        if type(value) in _NUMERIC_TYPES or isinstance(value, Enum):
            return value
        if isinstance(value, str):
            return self._redact_text(value, rule if isinstance(rule, Redaction) else Redaction.HIDE)
        if isinstance(value, Struct):
            if id(value) not in self._record_pairs:
                self._record_pairs[id(value)] = value, self.redact_fields(value, {})
            return self._record_pairs[id(value)][1]
        if isinstance(value, Mapping):
            return self._redact_mapping(value, rule)
        if isinstance(value, Sequence | Set) and not isinstance(value, bytes | bytearray):
            return self._redact_collection(value, rule)
        return value if isinstance(value, Number | date) else HIDDEN

    def _redact_mapping(
        self, mapping: Mapping[Any, Any], rule: Redaction | MappingRedaction
    ) -> dict[Any, Any]:
        rules = rule if isinstance(rule, MappingRedaction) else MappingRedaction(rule, rule)
        key_rule = Redaction.ID if rules.keys is Redaction.HIDE else rules.keys  # keys must stay distinct
        return {
            self.redact_value(key, key_rule): self.redact_value(value, rules.values)
            for key, value in mapping.items()
        }

    def _redact_collection(self, items: Sequence[Any] | Set[Any], rule: Redaction | MappingRedaction) -> Any:
        if _NUMERIC_TYPES.issuperset(map(type, items)):
            return items
        redacted_items = [self.redact_value(item, rule) for item in items]
        if isinstance(items, Set):
            return frozenset(redacted_items)
        return tuple(redacted_items) if isinstance(items, tuple) else redacted_items

    def redact_fields(self, record: StructType, overrides: Mapping[str, Any]) -> StructType:
        """Return `record` with `overrides`, and with every other field redacted by its rule."""
        record_type: type = type(record)
        rules, values = get_field_rules(record_type), dict(overrides)
        for name in record.__struct_fields__:
            if name in overrides:
                continue
            value, rule = getattr(record, name), rules.get(name, Redaction.HIDE)
            if rule is Redaction.ROW_NAME:
                rows = record.rows if isinstance(record, Finding) else ()
                values[name] = format_row_alias(rows[0]) if rows else "a row"
            elif rule is Redaction.LINE:
                is_public = is_public_file(getattr(record, "file"), self._public_paths)  # noqa: B009
                values[name] = value if is_public else None
            else:
                values[name] = self.redact_value(value, rule(record) if callable(rule) else rule)
        return replace(record, **values)

    def redact_manifest(self, manifest: Manifest) -> Manifest:
        """Replace paths and ids by row aliases, and drop the table."""
        aliases = list_row_names(manifest, redact=True)
        # Reversed, so that rows with the same file get the alias of the first of them.
        alias_by_location = dict(zip(reversed(manifest.locations), reversed(aliases), strict=True))
        # In a format without lines, the file that holds a row may be the image itself.
        public_files = {file for file in set(manifest.files) if is_public_file(file, self._public_paths)}
        lines = [
            line if file in public_files else 0
            for file, line in zip(manifest.files, manifest.lines, strict=True)
        ]
        files = [file if line else manifest.name for file, line in zip(manifest.files, lines, strict=True)]
        overrides = {
            "paths": aliases,
            "ids": aliases,
            "locations": [alias_by_location[location] for location in manifest.locations],
            "files": files,
            "lines": lines,
            "table": {},
            "notes": (REDACTION_NOTE, *self.redact_value(manifest.notes, Redaction.MESSAGE)),
        }
        return self.redact_fields(manifest, overrides)

    def redact_suppressions(self, suppressions: Suppressions) -> Suppressions:
        """Translate `suppressions` to the findings redacted so far, so that those stay suppressed."""
        row_keys = list(map(format_row_alias, range(len(suppressions.row_keys))))
        fingerprint_pairs = []
        if suppressions.waived or suppressions.inherited:
            for record, redacted_record in self._record_pairs.values():
                if isinstance(record, Finding) and isinstance(redacted_record, Finding):
                    fingerprints = map(compute_fingerprint, record.iter_keys(suppressions.row_keys))
                    redacted_fingerprints = map(compute_fingerprint, redacted_record.iter_keys(row_keys))
                    fingerprint_pairs += list(zip(fingerprints, redacted_fingerprints, strict=False))

        def translate_fingerprints(suppressed: frozenset[str]) -> frozenset[str]:
            """Several keys may become equal. The result is suppressed only if all of them are."""
            unsuppressed = {new for old, new in fingerprint_pairs if old not in suppressed}
            return frozenset(new for _, new in fingerprint_pairs) - unsuppressed

        overrides = {
            "row_keys": row_keys,
            "waived": translate_fingerprints(suppressions.waived),
            "inherited": translate_fingerprints(suppressions.inherited),
        }
        return self.redact_fields(suppressions, overrides)

    def _redact_text(self, text: str, rule: Redaction) -> str:
        if not text or rule is Redaction.KEEP:
            return text
        if rule is Redaction.ID:
            return self._id_aliases[text]
        if (rule, text) not in self._text_cache:
            self._text_cache[rule, text] = self._compute_redacted_text(text, rule)
        return self._text_cache[rule, text]

    def _compute_redacted_text(self, text: str, rule: Redaction) -> str:
        match rule:
            case Redaction.MESSAGE:
                return redact_message(text, self._public_terms)
            case Redaction.LABEL if self._manifest:
                return self._label_aliases[text] if self._has_private_labels else text
            case Redaction.LABEL_LIST:
                return ", ".join(self.redact_value(text.split(", "), Redaction.LABEL))
            case Redaction.PARTITION:
                return self._redact_partition(text)
            case Redaction.METRIC_VALUE:
                if (
                    text in _METRIC_LEVELS
                    or _SHA256_PATTERN.fullmatch(text)
                    or self._is_public_partition(text)
                ):
                    return text
                return self._partition_aliases.get(text, HIDDEN)
            case Redaction.OPTION:
                return f"--image-root={HIDDEN}" if text.startswith("--image-root=") else text
            case Redaction.FILE if self._manifest:
                is_manifest = format_path(Path(text)) == self._manifest.name
                return (
                    text if is_manifest or is_public_file(text, self._public_paths) else self._manifest.name
                )
        return HIDDEN

    def _redact_partition(self, name: str) -> str:
        from pytest_datacourt.core.partitions import (
            format_fold,
            parse_fold,  # imports numpy
        )

        fold_name = parse_fold(name)
        if fold_name is not None:
            return format_fold(self._redact_partition(fold_name))
        return name if self._is_public_partition(name) else self._partition_aliases[name]

    def _is_public_partition(self, name: str) -> bool:
        from pytest_datacourt.core.partitions import OTHER_FOLDS  # imports numpy

        if name in self._public_terms or name in ("folds", OTHER_FOLDS) or is_conventional_name(name):
            return True
        return bool(re.fullmatch(r"[1-9]?[0-9]", name)) and int(name) <= _MAX_PUBLIC_FOLD
