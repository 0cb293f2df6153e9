"""Finds and parses the Python files and notebooks of a project."""

import ast
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from importlib.util import decode_source
from pathlib import Path, PurePosixPath

import msgspec
from msgspec import Struct

from pytest_datacourt.checks.code_scan.model import CodeSettings
from pytest_datacourt.errors import InputError

_IGNORED_DIRECTORIES = {"__pycache__", "node_modules", "site-packages"}
_VIRTUAL_ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")

# A cell magic whose body is not Python.
_NON_PYTHON_CELL = re.compile(r"\s*%%(?!time|capture|prun)")
_TIMING_MAGIC = re.compile(r"^([ \t]*)%time(?:it)? +(?!-)", re.MULTILINE)
# A line magic, a shell command or a help request, with its continuation lines.
_IPYTHON_LINE = re.compile(
    r"^([ \t]*)(?:(?:\w+ *= *)?(?:%%?[a-zA-Z]|!(?!=))|(?:pip|conda|cd|ls) +[^ =]|\?|[\w.]+\?+$)(?:.*\\\n)*.*",
    re.MULTILINE,
)


class SourceFile(Struct, frozen=True):
    """A parsed file. The cells of a notebook are joined into one module, because they share a namespace."""

    relative_path: str
    tree: ast.Module
    lines: list[str]
    # For each of `lines`: the cell number (None in a script), and the line number within that cell.
    locations: list[tuple[int | None, int]]


class _Cell(Struct):
    cell_type: str
    source: str | list[str] = ""


class _Kernel(Struct):
    language: str = "python"


class _Metadata(Struct):
    kernelspec: _Kernel = msgspec.field(default_factory=_Kernel)


class _Notebook(Struct):
    cells: list[_Cell]
    metadata: _Metadata = msgspec.field(default_factory=_Metadata)


def read_source_files(root: Path, settings: CodeSettings) -> Iterator[SourceFile]:
    """Yield the files under `root` that `settings` selects.

    Raise InputError for a file that cannot be read or parsed, because it could contain a split.
    """
    for relative_path in sorted(_find_source_paths(root, settings)):
        try:
            cells = _read_code_cells(root / relative_path)
        except (OSError, SyntaxError, UnicodeDecodeError, msgspec.DecodeError) as error:
            raise InputError(f"cannot be read ({error})", relative_path) from error
        if cells:
            yield _parse_cells(relative_path, cells)


def _find_source_paths(root: Path, settings: CodeSettings) -> Iterator[str]:
    def raise_input_error(error: OSError) -> None:
        raise InputError(f"cannot be listed ({error.strerror})", error.filename)

    for directory, subdirectory_names, file_names in os.walk(root, onerror=raise_input_error):
        relative_directory = PurePosixPath(Path(directory).relative_to(root).as_posix())
        # os.walk descends only into the names that remain in this list.
        subdirectory_names[:] = [
            name
            for name in subdirectory_names
            if not _is_ignored_directory(Path(directory, name))
            and not _match_patterns(relative_directory / name, settings.exclude)
        ]
        for name in file_names:
            if name.startswith(".") or not name.endswith((".py", ".ipynb")):
                continue
            path = relative_directory / name
            if _match_patterns(path, settings.include) and not _match_patterns(path, settings.exclude):
                yield str(path)


def _is_ignored_directory(directory: Path) -> bool:
    if directory.name.startswith(".") or directory.name in _IGNORED_DIRECTORIES:
        return True
    return any(os.path.lexists(directory / marker) for marker in _VIRTUAL_ENVIRONMENT_MARKERS)


def _match_patterns(path: PurePosixPath, patterns: Sequence[str]) -> bool:
    """Return whether `path`, or one of its parents, matches one of the shell `patterns`."""
    return any(
        fnmatchcase(str(candidate), str(PurePosixPath(pattern)))
        for pattern in patterns
        for candidate in (path, *path.parents)
    )


def _read_code_cells(path: Path) -> dict[int | None, str]:
    """Return the Python code in `path` by cell number. A script is one cell with the number None."""
    if path.suffix == ".py":
        return {None: decode_source(path.read_bytes())}
    notebook = msgspec.json.decode(path.read_bytes(), type=_Notebook)
    if not notebook.metadata.kernelspec.language.lower().startswith("python"):
        return {}
    cells = {
        cell_number: "".join(cell.source).replace("\r\n", "\n").replace("\r", "\n")
        for cell_number, cell in enumerate(notebook.cells, 1)
        if cell.cell_type == "code"
    }
    return {cell_number: code for cell_number, code in cells.items() if not _NON_PYTHON_CELL.match(code)}


def _parse_cells(relative_path: str, cells: dict[int | None, str]) -> SourceFile:
    source = SourceFile(relative_path, tree=ast.Module([], []), lines=[], locations=[])
    for cell_number, code in cells.items():
        try:
            tree = _parse_code(code, is_notebook_cell=cell_number is not None)
        except (SyntaxError, ValueError, RecursionError) as error:
            prefix = "" if cell_number is None else f"cell {cell_number} "
            message = f"{prefix}does not parse ({getattr(error, 'msg', error)})"
            raise InputError(message, relative_path, getattr(error, "lineno", None)) from error
        lines = code.split("\n")
        source.tree.body.extend(ast.increment_lineno(tree, len(source.lines)).body)
        source.lines.extend(lines)
        source.locations.extend((cell_number, line_number) for line_number in range(1, len(lines) + 1))
    return source


def _parse_code(code: str, *, is_notebook_cell: bool) -> ast.Module:
    # Under -W error, an invalid escape sequence in the user's code would otherwise be a SyntaxError.
    with warnings.catch_warnings(action="ignore"):
        try:
            return ast.parse(code)
        except SyntaxError:
            if not is_notebook_cell:
                raise
            return ast.parse(_strip_ipython_syntax(code))


def _strip_ipython_syntax(code: str) -> str:
    """Replace magics and shell commands by `pass`, preserving line numbers and timed statements."""

    def make_pass_statement(match: re.Match[str]) -> str:
        indentation, continuation_count = match[1], match[0].count("\n")
        return f"{indentation}pass" + "\n" * continuation_count

    return _IPYTHON_LINE.sub(make_pass_statement, _TIMING_MAGIC.sub(r"\1", code))
