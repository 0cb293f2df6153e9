"""Strict YAML reading for contracts, settings and waivers. Every error names a file and a line.

A file is composed into a tree of nodes, within size limits. A node is then converted from its raw text to
the expected type, without YAML's implicit typing: `no` can be a string, and `010` is ten.
"""

import math
from collections.abc import Collection, Mapping
from enum import Enum
from io import BytesIO
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

import msgspec
import yaml
from yaml import CSafeLoader, MappingNode, ScalarNode, SequenceNode
from yaml import Node as Node
from yaml.constructor import SafeConstructor

from pytest_datacourt.core.files import format_path
from pytest_datacourt.core.names import normalize_name
from pytest_datacourt.errors import InputError, suggest_closest_name

MAX_BYTES = 16 * 2**20
MAX_DEPTH = 32
MAX_ALIASED_VALUES = 100_000

MERGE_KEY = "<<"
QUOTING_HINT = 'Operators and patterns need quotes: op: ">=", exclude: "*.py".'
_SIZE_LIMIT_TEXT = f"over the limit of {MAX_BYTES // 2**20} MiB for a YAML file"


def make_node_error(node: Node, problem: str) -> InputError:
    """Return an InputError located at the file and line of `node`."""
    return InputError(problem, node.start_mark.name, node.start_mark.line + 1)


def compose_file(path: Path) -> Node | None:
    """Compose the one document of the file at `path`, or return None if it is empty."""
    file_name = format_path(path)
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}", file_name) from error
    return compose_content(content, file_name)


def compose_content(content: bytes, file_name: str) -> Node | None:
    """Compose the one document in `content`, or return None if it is empty. `file_name` is for messages."""
    if len(content) > MAX_BYTES:
        raise InputError(f"is {_SIZE_LIMIT_TEXT}", file_name)

    stream = BytesIO(content)
    stream.name = file_name  # the parser copies it into every node's marks
    try:
        _check_limits(content, file_name)
        root: Node | None = yaml.compose(stream, CSafeLoader)
    except yaml.YAMLError as error:
        raise _convert_syntax_error(error, content, file_name) from error
    return root


def check_size(content: bytes, file_name: str) -> None:
    """Raise InputError if `content`, which is about to be written, is too large to be read back."""
    if len(content) > MAX_BYTES:
        raise InputError(f"would be {_SIZE_LIMIT_TEXT}, so it was left as it was", file_name)


def _check_limits(content: bytes, file_name: str) -> None:
    """Check the depth and the alias expansion on the event stream, before the recursive composer runs."""
    size_by_anchor: dict[str | None, int] = {}
    open_collections: list[tuple[str | None, int]] = []  # the anchor, and `value_count` at the start
    value_count = aliased_count = 0
    for event in yaml.parse(content, CSafeLoader):
        line = event.start_mark.line + 1 if event.start_mark else None
        value_count += 1
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, value_count))
            # An alias inside its own anchor expands without end.
            size_by_anchor[event.anchor] = MAX_ALIASED_VALUES + 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start_count = open_collections.pop()
            size_by_anchor[anchor] = value_count - start_count
        elif isinstance(event, yaml.AliasEvent):
            alias_size = size_by_anchor.get(event.anchor, 1)
            value_count += alias_size
            aliased_count += alias_size
        if len(open_collections) > MAX_DEPTH:
            raise InputError(f"nesting is over the limit of {MAX_DEPTH} levels", file_name, line)
        if aliased_count > MAX_ALIASED_VALUES:
            problem = f"aliases expand past the limit of {MAX_ALIASED_VALUES:,} values"
            raise InputError(problem, file_name, line)


def _convert_syntax_error(error: yaml.YAMLError, content: bytes, file_name: str) -> InputError:
    """Return an InputError with a hint for the most probable cause of `error`."""
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        line = content.count(b"\n", 0, getattr(error, "position", 0)) + 1
        return InputError("is not UTF-8 text. Save it as UTF-8.", file_name, line)
    line_index = error.problem_mark.line
    lines = content.splitlines()
    line_text = lines[line_index] if line_index < len(lines) else b""
    if b"\t" in line_text:
        hint = "Indent with spaces, not tabs."
    elif "\N{NO-BREAK SPACE}".encode() in content:
        hint = "The file has a no-break space, as text pasted from a web page may. Retype it as a space."
    elif line_text.startswith(b"```"):
        hint = "Remove the Markdown fence."
    elif any(unquoted_start in line_text for unquoted_start in (b": >", b": !", b": *", b": =")):
        hint = QUOTING_HINT
    else:
        hint = "Check the indentation: the keys of one rule or section must line up."
    return InputError(f"not valid YAML: {error.problem}. {hint}", file_name, line_index + 1)


def read_mapping(
    node: Node, allowed: Collection[str] | None = None, required: Collection[str] = ()
) -> dict[str, Node]:
    """Return the value nodes of the mapping `node`, by key, with merge keys resolved.

    Keys are respelled as in `allowed` or `required`. Raise InputError for a repeated key, for a missing
    key of `required`, and for a key outside `allowed`, unless that is None.
    """
    if not isinstance(node, MappingNode):
        raise make_node_error(node, "expected `key: value` entries here")
    merged_nodes: dict[str, Node] = {}
    explicit_nodes: dict[str, Node] = {}
    key_by_normalized_name = {normalize_name(key): key for key in allowed or required}
    for key_node, value_node in node.value:
        key_text = _read_text(key_node)
        key = key_by_normalized_name.get(normalize_name(key_text), key_text)
        if key == MERGE_KEY:
            merged_nodes |= read_mapping(value_node, allowed)
        elif allowed is not None and key not in allowed:
            raise make_node_error(key_node, f"unknown key '{key}'. {suggest_closest_name(key, allowed)}")
        elif key in explicit_nodes:
            first_line = explicit_nodes[key].start_mark.line + 1
            raise make_node_error(key_node, f"'{key}' is repeated: it was already set on line {first_line}")
        else:
            explicit_nodes[key] = value_node
    node_by_key = merged_nodes | explicit_nodes
    for key in required:
        if key not in node_by_key:
            raise make_node_error(node, f"'{key}' is missing")
    return node_by_key


def read_value(node: Node, value_type: Any) -> Any:
    """Convert `node` to `value_type`: a Struct, tuple, dict, enum or scalar type, or one of these or None."""
    value_type = _strip_metadata(value_type)
    origin, arguments = get_origin(value_type), get_args(value_type)
    if origin in (Union, UnionType):
        (non_null_type,) = (argument for argument in arguments if argument is not NoneType)
        return None if _is_null(node) else read_value(node, non_null_type)
    if origin is tuple:
        return _read_tuple(node, arguments)
    if origin is dict:
        return {key: read_value(value_node, arguments[1]) for key, value_node in read_mapping(node).items()}
    if isinstance(value_type, type) and issubclass(value_type, msgspec.Struct):
        return _read_struct(node, value_type)
    if isinstance(value_type, type) and issubclass(value_type, Enum):
        return _read_choice(node, {str(member.value).casefold(): member for member in value_type})
    if value_type is bool:
        return _read_choice(node, SafeConstructor.bool_values)
    return _read_scalar(node, value_type)


def check_version(node: Node, max_version: int) -> None:
    """Raise InputError unless `node` is a format version from 1 to `max_version`."""
    version = read_value(node, int)
    if not 1 <= version <= max_version:
        problem = f"format version {version} is unknown: this release reads {max_version}."
        raise make_node_error(node, f"{problem} Upgrade pytest-datacourt.")


def _strip_metadata(value_type: Any) -> Any:
    """Remove the `Annotated` metadata that is not a msgspec constraint, such as a redaction rule."""
    if get_origin(value_type) is not Annotated:
        return value_type
    base_type, *metadata = get_args(value_type)
    constraints = [item for item in metadata if isinstance(item, msgspec.Meta)]
    return Annotated[(base_type, *constraints)] if constraints else base_type


def _read_tuple(node: Node, item_types: tuple[Any, ...]) -> tuple[Any, ...]:
    """Read a sequence. Null is an empty sequence, and any other node is a sequence of one item."""
    if isinstance(node, SequenceNode):
        item_nodes = node.value
    elif _is_null(node):
        item_nodes = []
    else:
        item_nodes = [node]
    if ... not in item_types and len(item_nodes) != len(item_types):
        raise make_node_error(node, f"expected a list of {len(item_types)} values")
    return tuple(read_value(item_node, item_types[0]) for item_node in item_nodes)


def _read_struct(node: Node, struct_type: type[msgspec.Struct]) -> msgspec.Struct:
    fields = {field.encode_name: field for field in msgspec.structs.fields(struct_type)}
    required_keys = [key for key, field in fields.items() if field.required]
    if _is_null(node) and not required_keys:
        return struct_type()
    values = {
        fields[key].name: read_value(value_node, fields[key].type)
        for key, value_node in read_mapping(node, fields, required_keys).items()
    }
    return struct_type(**values)


def _read_choice(node: Node, value_by_text: Mapping[str, Any]) -> Any:
    text = _read_text(node)
    if text.casefold() not in value_by_text:
        raise make_node_error(
            node, f"'{text}' is not allowed here. {suggest_closest_name(text, value_by_text)}"
        )
    return value_by_text[text.casefold()]


def _read_scalar(node: Node, value_type: Any) -> Any:
    """Read a scalar. An empty string is valid only if `value_type` has the constraint `min_length=0`."""
    base_type, *constraints = get_args(value_type) or [value_type]
    allows_empty = any(constraint.min_length == 0 for constraint in constraints)
    if allows_empty and node.value == "" and not _is_null(node):
        return ""
    text = _read_text(node)
    try:
        value = msgspec.convert(base_type(text) if base_type in (int, float) else text, value_type)
    except msgspec.ValidationError as error:
        raise make_node_error(node, f"'{text}' is not allowed here: {error}") from error
    except ValueError as error:
        expected = "a whole number" if base_type is int else "a number, written with a decimal point"
        raise make_node_error(node, f"'{text}' is not {expected}") from error
    if isinstance(value, float) and not math.isfinite(value):
        raise make_node_error(node, f"'{text}' is not a finite number")
    return value


def _read_text(node: Node) -> str:
    if not isinstance(node, ScalarNode):
        raise make_node_error(node, "expected a single value here, not a list or `key: value` entries")
    text: str = node.value.strip()
    if not text:
        raise make_node_error(node, f"the value is empty. {QUOTING_HINT}")
    if "\0" in text:
        raise make_node_error(node, "the value holds a NUL character")
    return text


def _is_null(node: Node) -> bool:
    return node.tag == "tag:yaml.org,2002:null"
