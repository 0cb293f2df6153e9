"""Finds calls that split a dataset without passing the split to the guard. The code is never executed."""

import ast
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from pytest_datacourt.checks.code_scan.model import CodeScan, CodeSettings, UnguardedSplit
from pytest_datacourt.checks.code_scan.sources import SourceFile, read_source_files
from pytest_datacourt.core.findings import Cause, NotAssessed
from pytest_datacourt.errors import InputError

VERSION = "unguarded-v1"

_SPLITTERS = {
    "GroupKFold",
    "GroupShuffleSplit",
    "KFold",
    "LeaveOneGroupOut",
    "LeaveOneOut",
    "LeavePGroupsOut",
    "LeavePOut",
    "MultilabelStratifiedKFold",
    "MultilabelStratifiedShuffleSplit",
    "PredefinedSplit",
    "RandomSplitter",
    "RepeatedKFold",
    "RepeatedStratifiedKFold",
    "ShuffleSplit",
    "StratifiedGroupKFold",
    "StratifiedKFold",
    "StratifiedShuffleSplit",
    "TimeSeriesSplit",
    "TrainTestSplitter",
    "iterative_train_test_split",
    "random_split",
    "split_dataset",
    "train_test_split",
}
# These create their own folds unless the `cv` argument supplies some.
_CROSS_VALIDATORS = {
    "GridSearchCV",
    "HalvingGridSearchCV",
    "HalvingRandomSearchCV",
    "RandomizedSearchCV",
    "cross_val_predict",
    "cross_val_score",
    "cross_validate",
    "learning_curve",
    "permutation_test_score",
    "validation_curve",
}
# Keras and fastai split at random when a loader or `fit` receives one of these keywords.
_SPLIT_KEYWORDS = {"validation_split", "valid_pct"}
_KNOWN_PACKAGES = {
    "fastai",
    "iterstrat",
    "keras",
    "pytest_datacourt",
    "skmultilearn",
    "sklearn",
    "tensorflow",
    "torch",
}

_GUARD_FUNCTION = "check_split"
_GUARD_WRAPPER = "GuardedSplitter"
_LEAK_FREE_SPLITTER = "LeakFreeKFold"
_ALLOW_COMMENT = re.compile(r"#.*datacourt:\s*allow-split")

_SCOPE_TYPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.Module)
_MAX_ALIAS_DEPTH = 3


class _SplitCall(NamedTuple):
    name: str  # the splitter, the cross-validator or the keyword
    node: ast.Call


class _Binding(NamedTuple):
    target: ast.expr | ast.stmt | ast.arg
    values: list[ast.expr]  # empty for a parameter


def find_unguarded_splits(root: Path, settings: CodeSettings) -> CodeScan | NotAssessed:
    """Scan the files under `root`. Return NotAssessed if there are none, or if one cannot be parsed."""
    try:
        sources = list(read_source_files(root, settings))
    except InputError as error:
        return NotAssessed(Cause.DATA, f"{error}. Repair it, or list it under code.exclude in the settings")
    if not sources:
        return NotAssessed(Cause.DATA, f"there is no Python file or notebook to search under {root}")

    project_names = {
        node.name
        for source in sources
        for node in source.tree.body
        if isinstance(node, ast.FunctionDef | ast.ClassDef)
    }
    findings: list[UnguardedSplit] = []
    guarded_count = allowed_count = 0
    for source in sources:
        file_guarded_count, unguarded_calls = _classify_split_calls(source.tree, project_names)
        reported_calls = [call for call in unguarded_calls if not _has_allow_comment(source, call.node)]
        findings += _make_findings(source, reported_calls)
        guarded_count += file_guarded_count
        allowed_count += len(unguarded_calls) - len(reported_calls)
    return CodeScan(
        findings=tuple(findings), files_scanned=len(sources), guarded=guarded_count, allowed=allowed_count
    )


def _has_allow_comment(source: SourceFile, call: ast.Call) -> bool:
    return any(_ALLOW_COMMENT.search(line) for line in source.lines[call.lineno - 1 : call.end_lineno])


def _make_findings(source: SourceFile, calls: Sequence[_SplitCall]) -> Iterator[UnguardedSplit]:
    occurrence_counts: Counter[str] = Counter()
    for call in calls:
        cell_number, line_number = source.locations[call.node.lineno - 1]
        code = ast.unparse(call.node)
        yield UnguardedSplit(
            file=source.relative_path,
            line=line_number,
            cell=cell_number,
            call=call.name,
            code=code,
            occurrence=occurrence_counts[code],
        )
        occurrence_counts[code] += 1


def _classify_split_calls(tree: ast.Module, project_names: Container[str]) -> tuple[int, list[_SplitCall]]:
    """Return the number of guarded splits in `tree`, and the unguarded ones in source order."""
    data_flow = _DataFlow(tree)
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    name_by_call = {
        call: _get_library_name(data_flow.resolve_dotted_name(call.func), project_names) for call in calls
    }

    def is_split(call: ast.Call) -> bool:
        return name_by_call[call] in _SPLITTERS or name_by_call[call] in (_GUARD_WRAPPER, _LEAK_FREE_SPLITTER)

    def find_splits_passed_to(guard_name: str, positions: slice) -> set[ast.Call]:
        guard_calls = [call for call in calls if name_by_call[call] == guard_name]
        arguments = (value for call in guard_calls for value in _get_split_arguments(call, positions))
        return data_flow.find_origin_calls(arguments, is_split)

    # The manifest is the first argument of check_split and the second of GuardedSplitter.
    checked_splits = find_splits_passed_to(_GUARD_FUNCTION, slice(1, None))
    wrapped_splits = find_splits_passed_to(_GUARD_WRAPPER, slice(1))
    guarded_splits = checked_splits | wrapped_splits

    def has_unguarded_folds(call: ast.Call) -> bool:
        cv_arguments = (keyword.value for keyword in call.keywords if keyword.arg == "cv")
        splitters = data_flow.find_origin_calls(cv_arguments, is_split)
        # An unguarded splitter is reported where it is created. One that is wrapped elsewhere, but passed
        # to this call without its wrapper, is reported here.
        return not splitters or not splitters.isdisjoint(wrapped_splits - checked_splits)

    guarded_count = 0
    unguarded_calls = []
    for call in sorted(calls, key=_get_position):
        name = name_by_call[call]
        is_splitter = name in _SPLITTERS
        if name == _LEAK_FREE_SPLITTER or (is_splitter and call in guarded_splits):
            guarded_count += 1
        is_unguarded_splitter = is_splitter and call not in guarded_splits
        if is_unguarded_splitter or (name in _CROSS_VALIDATORS and has_unguarded_folds(call)):
            unguarded_calls.append(_SplitCall(name, call))
        elif keyword := _find_split_keyword(call):
            unguarded_calls.append(_SplitCall(keyword, call))
    return guarded_count, unguarded_calls


def _get_library_name(dotted_name: str, project_names: Container[str]) -> str:
    """Return the last part of `dotted_name`, or "" if it refers to one of `project_names`.

    A project's own `train_test_split` is judged by what it calls, not by its name.
    """
    package, name = dotted_name.partition(".")[0], dotted_name.rpartition(".")[2]
    return name if package in _KNOWN_PACKAGES or name not in project_names else ""


def _get_split_arguments(call: ast.Call, positions: slice) -> list[ast.expr]:
    """Return the positional arguments at `positions`, and every keyword argument except `manifest`."""
    return call.args[positions] + [keyword.value for keyword in call.keywords if keyword.arg != "manifest"]


def _find_split_keyword(call: ast.Call) -> str | None:
    for keyword in call.keywords:
        is_disabled = isinstance(keyword.value, ast.Constant) and not keyword.value.value
        if keyword.arg in _SPLIT_KEYWORDS and not is_disabled:
            return keyword.arg
    return None


class _DataFlow:
    """An approximate reaching-definitions analysis of one module."""

    def __init__(self, tree: ast.Module) -> None:
        self._parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
        self._imports = dict(_iter_imports(tree))
        self._bindings_by_name: dict[str, list[_Binding]] = defaultdict(list)
        for name, binding in sorted(_iter_bindings(tree), key=lambda item: _get_position(item[1].target)):
            self._bindings_by_name[name].append(binding)

    def resolve_dotted_name(self, node: ast.expr, max_depth: int = _MAX_ALIAS_DEPTH) -> str:
        """Follow imports and aliases to a name such as "sklearn.model_selection.KFold".

        A part that is not a name, such as a call, becomes an empty string.
        """
        if isinstance(node, ast.Attribute):
            return f"{self.resolve_dotted_name(node.value, max_depth)}.{node.attr}"
        if not isinstance(node, ast.Name):
            return ""
        match self._find_values(node):
            case [ast.Name() | ast.Attribute() as alias] if max_depth and node.id not in self._imports:
                return self.resolve_dotted_name(alias, max_depth - 1)
        return self._imports.get(node.id, node.id)

    def find_origin_calls(
        self, expressions: Iterable[ast.expr], is_origin: Callable[[ast.Call], bool]
    ) -> set[ast.Call]:
        """Trace `expressions` backwards to the nearest calls that satisfy `is_origin`."""
        origins: set[ast.Call] = set()
        visited: set[ast.AST] = set()
        stack: list[ast.AST] = list(expressions)
        while stack:
            node = stack.pop()
            if node in visited:
                continue
            visited.add(node)
            match node:
                case ast.Call() if is_origin(node):
                    origins.add(node)
                # In `splitter.split(data)`, `data` may come from an outer split, which stays unchecked.
                case ast.Call(func=ast.Attribute(attr="split", value=splitter)):
                    stack.append(splitter)
                case ast.Name() | ast.Attribute():
                    stack += [*self._find_values(node), *ast.iter_child_nodes(node)]
                case _:
                    stack += ast.iter_child_nodes(node)
        return origins

    def _find_values(self, use: ast.Name | ast.Attribute) -> list[ast.expr]:
        """Return the expressions that `use` may refer to. An attribute matches bindings in any scope."""
        bindings = self._bindings_by_name.get(_format_name(use), [])
        if isinstance(use, ast.Name):
            bindings = self._select_visible_bindings(bindings, use)
        return [value for binding in bindings for value in binding.values]

    def _select_visible_bindings(self, bindings: list[_Binding], use: ast.Name) -> list[_Binding]:
        ancestors = list(self._iter_ancestors(use))
        scopes = [node for node in ancestors if isinstance(node, _SCOPE_TYPES)]
        for scope in scopes:
            scope_bindings = [binding for binding in bindings if self._get_scope(binding.target) is scope]
            if not scope_bindings:
                continue
            if scope is scopes[0]:
                return list(self._iter_reaching_bindings(scope_bindings, use, ancestors))
            # A function body runs later, so it also sees what an enclosing scope binds below it.
            return scope_bindings
        return []

    def _iter_reaching_bindings(
        self, bindings: list[_Binding], use: ast.Name, ancestors: list[ast.AST]
    ) -> Iterator[_Binding]:
        """Yield the `bindings` before `use`, latest first, up to the first that is certain to have run."""
        for binding in reversed(bindings):
            statement = self._get_statement(binding.target)
            is_in_enclosing_block = self._parents[statement] in ancestors
            if isinstance(statement, ast.comprehension):
                if is_in_enclosing_block:
                    yield binding
                    return
                continue
            # In `cv = wrap(cv)`, the target precedes the use but is bound after it.
            is_same_assignment = isinstance(statement, ast.Assign) and statement in ancestors
            if _get_position(binding.target) < _get_position(use) and not is_same_assignment:
                yield binding
                if statement in ancestors or is_in_enclosing_block:
                    return

    def _iter_ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self._parents:
            node = self._parents[node]
            yield node

    def _get_scope(self, node: ast.AST) -> ast.AST:
        return next(ancestor for ancestor in self._iter_ancestors(node) if isinstance(ancestor, _SCOPE_TYPES))

    def _get_statement(self, node: ast.AST) -> ast.AST:
        """Return the innermost statement or comprehension clause that is or contains `node`."""
        while not isinstance(node, ast.stmt | ast.comprehension):
            node = self._parents[node]
        return node


def _get_position(node: ast.expr | ast.stmt | ast.arg) -> tuple[int, int]:
    return node.lineno, node.col_offset


def _format_name(node: ast.expr) -> str:
    """Return the source text of a name or an attribute chain, such as "self.cv"."""
    if isinstance(node, ast.Attribute):
        return f"{_format_name(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def _iter_imports(tree: ast.Module) -> Iterator[tuple[str, str]]:
    """Yield (local name, dotted name) for each import that binds another name than its dotted one."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.asname, alias.name) for alias in node.names if alias.asname)
        elif isinstance(node, ast.ImportFrom):
            yield from ((alias.asname or alias.name, f"{node.module}.{alias.name}") for alias in node.names)


def _iter_bindings(tree: ast.Module) -> Iterator[tuple[str, _Binding]]:
    for node in ast.walk(tree):
        match node:
            case ast.Assign(targets=targets, value=value):
                for target in targets:
                    yield from _iter_target_bindings(target, value)
            case (
                ast.AnnAssign(target=target, value=ast.expr() as value)
                | ast.NamedExpr(target=target, value=value)
                | ast.For(target=target, iter=value)
                | ast.comprehension(target=target, iter=value)
            ):
                yield from _iter_target_bindings(target, value)
            case ast.arg(arg=name):
                yield name, _Binding(node, [])
            case ast.FunctionDef(name=name):
                # A call of the function evaluates to whatever it returns or yields.
                results = [
                    child.value
                    for child in ast.walk(node)
                    if isinstance(child, ast.Return | ast.Yield | ast.YieldFrom) and child.value
                ]
                yield name, _Binding(node, results)


def _iter_target_bindings(target: ast.expr, value: ast.expr) -> Iterator[tuple[str, _Binding]]:
    """Bind each name in `target`, which may be a tuple, to the whole of `value`."""
    for node in ast.walk(target):
        if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield _format_name(node), _Binding(node, [value])
