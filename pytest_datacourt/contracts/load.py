"""Discovery of contract files, and their conversion to validated rules."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from pytest_datacourt.contracts.catalog import Catalog
from pytest_datacourt.core.files import format_path
from pytest_datacourt.core.metrics import Kind, Metric
from pytest_datacourt.core.names import get_canonical_split
from pytest_datacourt.core.rules import Contract, Operator, Query, Rule, Scope, Severity, Value, list_filters
from pytest_datacourt.core.yaml import (
    MAX_BYTES,
    Node,
    check_version,
    compose_file,
    make_node_error,
    read_mapping,
    read_value,
)
from pytest_datacourt.errors import InputError, suggest_closest_name

FORMAT_VERSION = 1
BUILT_IN_NAME = "<built-in>"

CONTRACT_KEYS = ("datacourt", "name", "description", "rules")
REQUIRED_KEYS = ("metric", "op", "value")
FILTER_KEYS = ("column", "splits", "scope")
RULE_KEYS = (*REQUIRED_KEYS, *FILTER_KEYS, "name", "severity", "if_applicable")

_ORDERING_OPERATORS = tuple(op for op in Operator if op is not Operator.INCLUDES)
OPERATORS_BY_KIND = dict.fromkeys(Kind, _ORDERING_OPERATORS) | {
    Kind.NAMES: (Operator.INCLUDES, Operator.EQUAL),
    Kind.TEXT: (Operator.EQUAL, Operator.NOT_EQUAL),
}

# Contracts are recognized in the raw text: another tool's file need not be valid YAML, and a contract
# with a syntax error must not be ignored.
_CONTRACT_KEY_PATTERN = re.compile(
    rb"""(?im)(^|[{,] *)["']?(datacourt|rules)["']? *:|^[ \t]+datacourt *:|- *\{? *metric *:"""
)
_CONTENT_LINE_PATTERN = re.compile(rb"(?m)^[ \t]*(?!---)[^#\s]")
# The keys are ASCII, so UTF-8 and UTF-16 are equal once byte order marks and NUL bytes are removed.
_ENCODING_BYTES = b"\x00\xef\xbb\xbf\xfe\xff"
_PERCENTAGE_PATTERN = re.compile(r"(\d+\.?\d*) ?%")


class ContractFiles(Struct, frozen=True):
    paths: tuple[Path, ...]  # if empty, the built-in contract applies
    ignored: tuple[Path, ...] = ()  # YAML files that are not contracts


def get_builtin_contract_path() -> Path:
    """Return the built-in contract's file: beside this module in a wheel, at the top level in a checkout."""
    package_directory = Path(__file__).parent
    packaged_path = package_directory / "default.yaml"
    if packaged_path.exists():
        return packaged_path
    return package_directory.parents[1] / "contracts" / "default.yaml"


def find_contracts(root: Path, configured_path: str | None) -> ContractFiles:
    """Return the contracts at `configured_path`, a file or a directory. The default is `root/contracts`."""
    search_path = root / "contracts" if configured_path is None else Path(configured_path)
    if configured_path is not None and not search_path.is_dir():
        if not search_path.exists():
            raise InputError("there is no such contract file or directory", format_path(search_path))
        return ContractFiles((search_path,))
    yaml_paths = sorted(
        path for path in search_path.rglob("*") if path.suffix.lower() in (".yaml", ".yml") and path.is_file()
    )
    contract_paths = tuple(filter(_is_contract_file, yaml_paths))
    if configured_path is not None and not contract_paths:
        problem = "this directory has no contract: a YAML file that starts with `datacourt: 1`"
        raise InputError(problem, format_path(search_path))
    return ContractFiles(contract_paths, tuple(path for path in yaml_paths if path not in contract_paths))


def _is_contract_file(path: Path) -> bool:
    """An unreadable or empty file counts as a contract, so that loading it reports the error."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES).translate(None, _ENCODING_BYTES)
    except OSError:
        return True
    return bool(_CONTRACT_KEY_PATTERN.search(content)) or not _CONTENT_LINE_PATTERN.search(content)


def load_contract(path: Path | None, catalog: Catalog) -> Contract:
    """Load the contract at `path`, or the built-in one for None. Raise InputError if it is invalid."""
    file = BUILT_IN_NAME if path is None else format_path(path)
    document = compose_file(path or get_builtin_contract_path())
    if document is None:
        raise InputError("the contract is empty, so it would check nothing", file, 1)
    nodes = read_mapping(document, CONTRACT_KEYS)
    if "datacourt" not in nodes:
        raise make_node_error(document, f"a contract must start with `datacourt: {FORMAT_VERSION}`")
    check_version(nodes["datacourt"], FORMAT_VERSION)
    rule_nodes = nodes["rules"].value if "rules" in nodes else None
    if not rule_nodes:
        raise make_node_error(
            nodes.get("rules", document), "the contract has no rules, so it would check nothing"
        )
    if not isinstance(rule_nodes, list) or not isinstance(rule_nodes[0], Node):
        raise make_node_error(nodes["rules"], "`rules` must be a list: start each rule with a dash")
    return Contract(
        name=read_value(nodes["name"], str) if "name" in nodes else Path(file).stem,
        description=read_value(nodes["description"], str) if "description" in nodes else "",
        file=file,
        rules=_make_names_unique([_read_rule(node, file, catalog) for node in rule_nodes]),
    )


def _read_rule(rule_node: Node, file: str, catalog: Catalog) -> Rule:
    nodes = read_mapping(rule_node, RULE_KEYS, REQUIRED_KEYS)
    metric = _read_metric(nodes, catalog)
    op, valid_operators = read_value(nodes["op"], Operator), OPERATORS_BY_KIND[metric.kind]
    if op not in valid_operators:
        problem = f"{metric.name} cannot be tested with '{op}'. Use {', '.join(valid_operators)}."
        raise make_node_error(nodes["op"], problem)
    query = Query(
        column=read_value(nodes["column"], str) if "column" in nodes else None,
        splits=_read_split_names(nodes["splits"]) if "splits" in nodes else (),
    )
    scope = read_value(nodes["scope"], Scope) if "scope" in nodes else Scope.ALL
    filters = ",".join(filter(None, list_filters(query, scope)))
    default_name = f"{metric.name}[{filters}]" if filters else metric.name
    return Rule(
        name=_escape_item_name(read_value(nodes["name"], str) if "name" in nodes else default_name),
        metric=metric.name,
        op=op,
        value=_read_value(nodes["value"], metric),
        query=query,
        severity=read_value(nodes["severity"], Severity) if "severity" in nodes else Severity.ERROR,
        scope=scope,
        if_applicable=read_value(nodes["if_applicable"], bool) if "if_applicable" in nodes else False,
        file=file,
        line=rule_node.start_mark.line + 1,
    )


def _read_metric(nodes: Mapping[str, Node], catalog: Catalog) -> Metric:
    """Look up the rule's metric, and check that it accepts the rule's filters."""
    name = read_value(nodes["metric"], str)
    if name.casefold() not in catalog:
        raise make_node_error(
            nodes["metric"], f"unknown metric '{name}'. {suggest_closest_name(name, catalog)}"
        )
    metric = catalog[name.casefold()]
    for key in FILTER_KEYS:
        if key in nodes and key not in metric.accepts:
            problem = f"{metric.name} takes no `{key}`. `datacourt metrics` lists what each takes."
            raise make_node_error(nodes[key], problem)
    return metric


def _read_value(node: Node, metric: Metric) -> Value:
    if metric.kind is Kind.NAMES:
        return _read_split_names(node)
    text: str = read_value(node, str)
    match metric.kind:
        case Kind.TEXT:
            return text
        case Kind.LEVEL:
            return _parse_level(text, node, metric)
        case Kind.COUNT:
            return int(read_value(node, Annotated[int, Meta(ge=0)]))
        case Kind.FRACTION:
            return _parse_fraction(text, node, metric)
    return float(read_value(node, float))


def _parse_level(text: str, node: Node, metric: Metric) -> str:
    level = {level.casefold(): level for level in metric.levels}.get(text.casefold().replace(" ", "_"))
    if level is None:
        problem = f"'{text}' is not a level of {metric.name}. Choose from: {', '.join(metric.levels)}."
        raise make_node_error(node, problem)
    return level


def _parse_fraction(text: str, node: Node, metric: Metric) -> float:
    percentage = _PERCENTAGE_PATTERN.fullmatch(text)
    # An exponent instead of a division by 100, so that 0.7% is exactly the float 0.007.
    fraction: float = float(f"{percentage[1]}e-2") if percentage else read_value(node, float)
    if not 0 <= fraction <= 1:
        raise make_node_error(
            node, f"{metric.name} lies between 0 and 1, so {text} tests nothing. Write 0.02 or 2%."
        )
    return fraction


def _read_split_names(node: Node) -> tuple[str, ...]:
    """Read a list or a comma-separated string of split names, in their canonical spellings."""
    names = [name.strip() for item in read_value(node, tuple[str, ...]) for name in item.split(",")]
    if not names:
        raise make_node_error(node, "the list is empty, so it would check nothing")
    return tuple(dict.fromkeys(get_canonical_split(name) or name for name in names))


def _escape_item_name(name: str) -> str:
    """pytest splits node ids at `::`, and prints them where a CI runner looks for commands."""
    return re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", re.sub(r":{2,}|#{2,}", "-", name))


def _make_names_unique(rules: Sequence[Rule]) -> tuple[Rule, ...]:
    """Append the operator and the value to each repeated name, so that no name depends on a position."""
    name_counts = Counter(rule.name for rule in rules)
    rule_by_name: dict[str, Rule] = {}
    for rule in rules:
        name = rule.name
        if name_counts[name] > 1:
            value = ",".join(rule.value) if isinstance(rule.value, tuple) else rule.value
            name = _escape_item_name(f"{name}[{rule.op}{value}]")
        if name in rule_by_name:
            first_line = rule_by_name[name].line
            problem = f"this repeats the rule on line {first_line}. Remove one, or give each a `name`."
            raise InputError(problem, rule.file, rule.line)
        rule_by_name[name] = replace(rule, name=name)
    return tuple(rule_by_name.values())
