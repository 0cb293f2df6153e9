"""Read and edit the waivers file. An edit keeps all other text, since users write in the file too."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from operator import attrgetter
from pathlib import Path
from textwrap import indent
from typing import Any, NamedTuple

import msgspec
import yaml

from pytest_datacourt.core import yaml as yamlfile
from pytest_datacourt.core.files import format_path, update_file
from pytest_datacourt.errors import InputError
from pytest_datacourt.history.model import Waiver

FORMAT_VERSION = 2
_EMPTY_FILE = f"""\
# Findings that the team has accepted, one entry each. They stay visible in every report.
format_version: {FORMAT_VERSION}
waivers:
"""
_BYTE_ORDER_MARK = "\ufeff"
_LINE_WIDTH = 1000  # wide enough that PyYAML does not wrap an `about` text


class _WaiverFile(msgspec.Struct, frozen=True):
    format_version: int
    waivers: tuple[Waiver, ...] = ()


class WaiverEdit(msgspec.Struct, frozen=True, kw_only=True):
    added: Sequence[Waiver] = ()
    removed: Collection[Waiver] = ()
    # Maps an existing waiver to a copy that sets some of its unset fields.
    extended: Mapping[Waiver, Waiver] = {}

    def apply_to(self, waivers: Sequence[Waiver]) -> list[Waiver]:
        kept_waivers = (self.extended.get(waiver, waiver) for waiver in waivers if waiver not in self.removed)
        return [*kept_waivers, *self.added]


class _Replacement(NamedTuple):
    """New text for a range of character offsets."""

    start: int
    end: int
    text: str


class _DumperWithoutAliases(yaml.CSafeDumper):
    """Writes no anchors, so that each entry is removable although all share one `expires` object."""

    def ignore_aliases(self, data: object) -> bool:
        return True


def read_waivers(path: Path) -> tuple[Waiver, ...]:
    """Return the waivers in `path`, or none if the file does not exist."""
    return _parse_waivers(yamlfile.compose_file(path) if path.exists() else None)


def _parse_waivers(document: yaml.Node | None) -> tuple[Waiver, ...]:
    if document is None:
        return ()
    version_node = yamlfile.read_mapping(document, required=["format_version"])["format_version"]
    yamlfile.check_version(version_node, FORMAT_VERSION)
    waiver_file: _WaiverFile = yamlfile.read_value(document, _WaiverFile)
    return waiver_file.waivers


def edit_waivers(path: Path, plan_edit: Callable[[Sequence[Waiver]], WaiverEdit]) -> WaiverEdit:
    """Apply the edit that `plan_edit` returns for the file's current waivers, under a lock, and return it."""
    name, edit = format_path(path), plan_edit(read_waivers(path))

    def edit_content(content: bytes | None) -> bytes:
        nonlocal edit
        content = content or b""
        if yamlfile.compose_content(content, name) is None:
            if content.strip():  # only comments
                content += b"\n"
            content += _EMPTY_FILE.encode()
        waivers = _parse_waivers(yamlfile.compose_content(content, name))
        edit = plan_edit(waivers)
        try:
            edited = _edit_text(content.decode(), name, waivers, edit).encode()
        except UnicodeDecodeError as error:
            raise InputError("cannot be edited, because it is not UTF-8. Save it as UTF-8.", name) from error
        yamlfile.check_size(edited, name)
        try:
            edited_waivers = list(_parse_waivers(yamlfile.compose_content(edited, name)))
        except InputError:
            edited_waivers = None
        if edited_waivers != edit.apply_to(waivers):
            raise InputError(
                "cannot be edited without changing other entries, so it was left unchanged. "
                "Write each waiver as its own `- finding: ...` block, without YAML anchors.",
                name,
            )
        return edited

    if edit.added or edit.removed or edit.extended:
        update_file(path, edit_content)
    return edit


def _edit_text(original: str, name: str, waivers: Sequence[Waiver], edit: WaiverEdit) -> str:
    """Apply `edit` to the text `original` of the file `name`, which parses to `waivers`."""
    text = original.removeprefix(_BYTE_ORDER_MARK)
    newline = "\r\n" if "\r\n" in text else "\n"
    pieces = [_BYTE_ORDER_MARK] if text != original else []
    if not text.endswith("\n"):
        text += newline
    document = yamlfile.compose_content(text.encode(), name)
    assert isinstance(document, yaml.MappingNode)
    offset = 0
    replacements = _iter_replacements(text, document, waivers, edit)
    for start, end, new_text in sorted(replacements, key=attrgetter("start", "end")):
        pieces += [text[offset:start], new_text.replace("\n", newline)]
        offset = end
    return "".join([*pieces, text[offset:]])


def _iter_replacements(
    text: str, document: yaml.MappingNode, waivers: Sequence[Waiver], edit: WaiverEdit
) -> Iterator[_Replacement]:
    nodes = yamlfile.read_mapping(document, _WaiverFile.__struct_fields__)
    if edit.added or edit.extended:
        version_node = nodes["format_version"]
        yield _Replacement(_get_start(version_node), _get_end(version_node), str(FORMAT_VERSION))
    list_node = nodes.get("waivers")
    entries = list_node.value if isinstance(list_node, yaml.SequenceNode) else []
    for entry, waiver in zip(entries, waivers, strict=False):
        if waiver in edit.extended:
            yield _extend_entry(text, entry, waiver, edit.extended[waiver])
    removed_indices = [
        index for index, waiver in enumerate(waivers[: len(entries)]) if waiver in edit.removed
    ]
    added = [_to_mapping(waiver) for waiver in edit.added]

    if isinstance(list_node, yaml.SequenceNode) and list_node.flow_style and (entries or document.flow_style):
        yield from _edit_flow_sequence(list_node, removed_indices, added)
    elif list_node and entries:
        for index in removed_indices:
            line_start = text.rfind("\n", 0, _get_start(entries[index])) + 1
            yield _Replacement(line_start, _find_entry_end(text, entries[index]), "")
        offset = _find_entry_end(text, entries[-1])
        yield _Replacement(offset, offset, indent(_dump_yaml(added), " " * _get_column(list_node)))
    elif list_node:  # null or []
        offset = text.index("\n", _get_end(list_node)) + 1
        yield _Replacement(_get_start(list_node), _get_end(list_node), "")
        yield _Replacement(offset, offset, indent(_dump_yaml(added), " " * _get_column(document)))
    else:
        yield _Replacement(len(text), len(text), f"waivers:\n{_dump_yaml(added)}")


def _edit_flow_sequence(
    node: yaml.SequenceNode, removed_indices: Sequence[int], added: Sequence[Mapping[str, Any]]
) -> Iterator[_Replacement]:
    """Yield the replacements for a list of waivers that is written as `[{...}, {...}]`."""
    entries, bracket_offset = node.value, _get_end(node) - 1
    starts = [*map(_get_start, entries), bracket_offset]
    for index in removed_indices:
        yield _Replacement(starts[index], starts[index + 1], "")
    if not added:
        return
    is_last_entry_kept = bool(entries) and len(entries) - 1 not in removed_indices
    if is_last_entry_kept:
        offset = _get_end(entries[-1])
        yield _Replacement(offset, offset, f", {_dump_flow_items(added)}")
    else:
        yield _Replacement(bracket_offset, bracket_offset, _dump_flow_items(added))


def _extend_entry(text: str, entry: yaml.MappingNode, old: Waiver, new: Waiver) -> _Replacement:
    """Return the insertion that appends to `entry` the fields that `new` sets and `old` does not."""
    fields = {key: value for key, value in _to_mapping(new).items() if not getattr(old, key)}
    if entry.flow_style:
        offset = _get_end(entry.value[-1][1])
        return _Replacement(offset, offset, f", {_dump_flow_items(fields)}")
    offset = _find_entry_end(text, entry)
    return _Replacement(offset, offset, indent(_dump_yaml(fields), " " * _get_column(entry)))


def _find_entry_end(text: str, node: yaml.Node) -> int:
    """Return the offset after the entry's last line. A block's own end mark lies after the next comments."""
    while isinstance(node, yaml.CollectionNode) and not node.flow_style:
        node = node.value[-1][1] if isinstance(node, yaml.MappingNode) else node.value[-1]
    return text.index("\n", _get_end(node) - 1) + 1


def _get_start(node: yaml.Node) -> int:
    return int(node.start_mark.index)


def _get_end(node: yaml.Node) -> int:
    return int(node.end_mark.index)


def _get_column(node: yaml.Node) -> int:
    return int(node.start_mark.column)


def _to_mapping(waiver: Waiver) -> dict[str, Any]:
    return {key: value for key, value in msgspec.structs.asdict(waiver).items() if value}


def _dump_yaml(data: Collection[Any], *, flow_style: bool = False) -> str:
    if not data:
        return ""
    return yaml.dump(
        data,
        Dumper=_DumperWithoutAliases,
        default_flow_style=flow_style,
        sort_keys=False,
        allow_unicode=True,
        width=_LINE_WIDTH,
    )


def _dump_flow_items(data: Collection[Any]) -> str:
    """Return `data` in flow style, without the enclosing brackets or braces."""
    return _dump_yaml(data, flow_style=True).rstrip()[1:-1]
