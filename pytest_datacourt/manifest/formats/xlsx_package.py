"""Edit cells in the XML of an xlsx package, and copy every other part unchanged.

Saving through openpyxl would discard the results of all formulas, and the parts that it cannot parse.
"""

import html
import io
import posixpath
import re
import zipfile
from collections.abc import Mapping
from typing import NamedTuple
from xml.etree import ElementTree

from pytest_datacourt.errors import InputError
from pytest_datacourt.manifest.formats.tabular import format_cell


def _compile_element_pattern(tag: str) -> re.Pattern[str]:
    """Return a pattern for a `tag` element, with the groups prefix, attributes and content."""
    return re.compile(
        rf"<(?P<prefix>(?:\w+:)?){tag}(?P<attributes>(?:\s[^>]*?)??)\s*"
        rf"(?:/>|>(?P<content>.*?)</(?P=prefix){tag}\s*>)",
        re.DOTALL,
    )


_ROW = _compile_element_pattern("row")
_CELL = _compile_element_pattern("c")
_FORMULA = _compile_element_pattern("f")
_DIMENSION = _compile_element_pattern("dimension")
_CALCULATION = _compile_element_pattern("calcPr")
# Formulas, names, merged cells, tables, links, comments and drawings all refer to rows by number.
_ROW_REFERENCE = re.compile(
    r"<(?:\w+:)?(?:f|definedName|worksheetSource|mergeCell|autoFilter|conditionalFormatting|dataValidation"
    r"|hyperlink|tablePart|drawing|legacyDrawing)[\s/>]"
)
_CALCULATION_CHAIN_ENTRY = re.compile(r"<[^<>]*calcChain\.xml[^<>]*/>")
# Matches up to the position at which the schema requires a new calcPr element.
_BEFORE_CALCULATION = re.compile(
    r".*</(\w+:|)(?:sheets|functionGroups|externalReferences|definedNames)>", re.DOTALL
)


class WorksheetEdits(NamedTuple):
    cells: Mapping[int, Mapping[int, object]]  # new values, by row number and column number
    dropped_lines: frozenset[int]


def edit_package(content: bytes, name: str, edits_by_title: Mapping[str, WorksheetEdits]) -> bytes:
    """Return the xlsx file `content` with the edits of each worksheet applied. `name` is for messages."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        members = archive.infolist()
        parts = {member.filename: archive.read(member) for member in members}
        workbook_part = next(
            target for kind, target in _read_relationships(archive, "").values() if kind == "officeDocument"
        )
        part_by_title = _find_worksheet_parts(archive, workbook_part)
    texts = {
        part: data.decode(errors="surrogateescape")
        for part, data in parts.items()
        if part.endswith((".xml", ".rels"))
    }
    # Rows are renumbered only if nothing refers to them. Otherwise a dropped row is left empty.
    can_renumber = not any(map(_ROW_REFERENCE.search, texts.values()))
    has_formulas = any(_FORMULA.search(texts.get(part, "")) for part in part_by_title.values())
    for title, edits in edits_by_title.items():
        part = part_by_title[title]
        if not _ROW.search(texts.get(part, "")):
            raise InputError("has a worksheet that is not UTF-8 XML. Write .csv instead.", name)
        if edits.cells or edits.dropped_lines:
            texts[part] = _edit_worksheet(texts[part], edits, name, can_renumber=can_renumber)
    if has_formulas:
        texts[workbook_part] = _request_recalculation(texts[workbook_part])
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for member in members:
            part = member.filename
            # The calculation chain may list a formula that is gone. Excel rebuilds a missing chain.
            if part.endswith("calcChain.xml"):
                continue
            if part.endswith((".rels", "[Content_Types].xml")):
                texts[part] = _CALCULATION_CHAIN_ENTRY.sub("", texts[part])
            if part in texts:
                parts[part] = texts[part].encode(errors="surrogateescape")
            archive.writestr(member, parts[part])
    return buffer.getvalue()


def _read_relationships(archive: zipfile.ZipFile, part: str) -> dict[str, tuple[str, str]]:
    """Return the kind and the target part of each relationship of `part`, by relationship id."""
    directory, file_name = posixpath.split(part)
    root = ElementTree.fromstring(archive.read(posixpath.join(directory, "_rels", f"{file_name}.rels")))
    return {
        element.attrib["Id"]: (
            posixpath.basename(element.attrib["Type"]),
            posixpath.normpath(posixpath.join(directory, element.attrib["Target"])).lstrip("/"),
        )
        for element in root
    }


def _find_worksheet_parts(archive: zipfile.ZipFile, workbook_part: str) -> dict[str, str]:
    """Return the name of each worksheet's part, by worksheet title."""
    relationships = _read_relationships(archive, workbook_part)
    return {
        sheet.attrib["name"]: relationships[value][1]
        for sheet in ElementTree.fromstring(archive.read(workbook_part)).iterfind("{*}sheets/{*}sheet")
        for attribute, value in sheet.attrib.items()
        if attribute.endswith("}id") and value in relationships
    }


def _request_recalculation(workbook_xml: str) -> str:
    """Set fullCalcOnLoad, since the saved results of formulas that depend on an edited cell are stale."""
    if match := _CALCULATION.search(workbook_xml):
        attributes = _set_attribute(match["attributes"], "fullCalcOnLoad", "1")
        return workbook_xml.replace(match[0], f"<{match['prefix']}calcPr{attributes}/>")
    return _BEFORE_CALCULATION.sub(r'\g<0><\1calcPr fullCalcOnLoad="1"/>', workbook_xml, count=1)


def _get_attribute(attributes: str, name: str) -> str | None:
    match = re.search(rf"""\s{name}\s*=\s*["']([^"']*)""", attributes)
    return match[1] if match else None


def _set_attribute(attributes: str, name: str, value: object | None) -> str:
    """Return the `attributes` text with `name` set to `value`, or removed if `value` is None."""
    other_attributes = re.sub(rf"""\s+{name}\s*=\s*["'][^"']*["']""", "", attributes)
    return other_attributes if value is None else f' {name}="{value}"{other_attributes}'


def _edit_worksheet(xml: str, edits: WorksheetEdits, name: str, *, can_renumber: bool) -> str:
    """Apply `edits` to a worksheet's `xml`. A dropped row is removed if `can_renumber`, else emptied."""
    line = removed_count = 0
    # The first cell of a shared formula holds its text. If that cell is replaced, the others need their own.
    orphaned_formulas: dict[str | None, tuple[str, str]] = {}

    def edit_row(row: re.Match[str]) -> str:
        nonlocal line, removed_count
        # In SpreadsheetML, "r" is the row number or cell reference, "s" the style and "t" the value type.
        line = int(_get_attribute(row["attributes"], "r") or line + 1)
        is_dropped = line in edits.dropped_lines
        if is_dropped and can_renumber:
            removed_count += 1
            return ""
        if not (is_dropped or line in edits.cells or removed_count or orphaned_formulas):
            return row[0]
        cells = _match_cells(row["content"] or "")
        new_values = dict.fromkeys(cells) if is_dropped else edits.cells.get(line, {})
        prefix, new_line, elements = row["prefix"], line - removed_count, []
        for number in sorted({*cells, *new_values}):
            cell, reference = cells.get(number), _format_reference(number, new_line)
            attributes, content = (cell["attributes"], cell["content"] or "") if cell else ("", "")
            if number in new_values:
                orphaned_formulas.update(_get_shared_formula(content, reference, name))
                cell_type, content = _format_value(new_values[number], prefix)
                style = _set_attribute("", "s", _get_attribute(attributes, "s"))
                attributes = _set_attribute(style, "t", cell_type)
            else:
                content = _expand_shared_formula(content, reference, orphaned_formulas)
            elements.append(f"<{prefix}c{_set_attribute(attributes, 'r', reference)}>{content}</{prefix}c>")
        attributes = _set_attribute(_set_attribute(row["attributes"], "spans", None), "r", new_line)
        return f"<{prefix}row{attributes}>{''.join(elements)}</{prefix}row>"

    # The dimension element is optional, and a reader that trusts a stale one misses an appended column.
    return _DIMENSION.sub("", _ROW.sub(edit_row, xml), count=1)


def _match_cells(row_content: str) -> dict[int, re.Match[str]]:
    """Return a row's cell elements by column number."""
    from openpyxl.utils.cell import coordinate_to_tuple

    cells, number = {}, 0
    for cell in _CELL.finditer(row_content):
        reference = _get_attribute(cell["attributes"], "r")
        number = coordinate_to_tuple(reference)[1] if reference else number + 1
        cells[number] = cell
    return cells


def _format_reference(column_number: int, line: int) -> str:
    from openpyxl.utils.cell import get_column_letter

    return f"{get_column_letter(column_number)}{line}"


def _format_value(value: object, prefix: str) -> tuple[str | None, str]:
    """Return the `t` attribute and the content of a cell element that holds `value`."""
    match value:
        case None:
            return None, ""
        case bool():
            return "b", f"<{prefix}v>{int(value)}</{prefix}v>"
        case int() | float():
            return None, f"<{prefix}v>{value!r}</{prefix}v>"
    text = html.escape(format_cell(value), quote=False)
    return "inlineStr", f'<{prefix}is><{prefix}t xml:space="preserve">{text}</{prefix}t></{prefix}is>'


def _get_shared_formula(cell_content: str, reference: str, name: str) -> dict[str | None, tuple[str, str]]:
    """Return the text and the origin of the shared formula that this cell defines, by its shared index."""
    formula = _FORMULA.search(cell_content)
    if not formula or ":" not in (_get_attribute(formula["attributes"], "ref") or ""):
        return {}
    if _get_attribute(formula["attributes"], "t") != "shared":
        raise InputError(
            f"cell {reference} must change, but holds an array formula. Write .csv instead.", name
        )
    return {_get_attribute(formula["attributes"], "si"): (html.unescape(formula["content"] or ""), reference)}


def _expand_shared_formula(
    cell_content: str, reference: str, formulas: Mapping[str | None, tuple[str, str]]
) -> str:
    """Replace a reference to one of the shared `formulas` by the formula, translated to this cell."""
    from openpyxl.formula.translate import Translator

    formula = _FORMULA.search(cell_content)
    if formula is None:
        return cell_content
    shared_index = _get_attribute(formula["attributes"], "si")
    if shared_index not in formulas:
        return cell_content
    text, origin = formulas[shared_index]
    translated = html.escape(Translator(f"={text}", origin).translate_formula(reference)[1:], quote=False)
    return cell_content.replace(formula[0], f"<{formula['prefix']}f>{translated}</{formula['prefix']}f>")
