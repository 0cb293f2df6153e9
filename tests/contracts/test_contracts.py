"""Loading, validation and evaluation of contracts."""

import json
from pathlib import Path

import jsonschema
import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import pytest_datacourt
from tests.helpers import run_command, write_contract, write_object_manifest

pytestmark = pytest.mark.usefixtures("_leaky_manifest")

ROOT = Path(__file__).parents[2]
SHIPPED_CONTRACTS = sorted((ROOT / "contracts").glob("*.yaml"))
HEADER = "datacourt: 1\nrules:\n"


@pytest.fixture
def _leaky_manifest(in_tmp_path):
    write_object_manifest(
        ("a", "train"),
        ("b", "train"),
        ("a", "val"),
        ("c", "val"),
        ("b", "test"),
        ("c", "test"),
        ("d", "test"),
    )
    Path("contracts").mkdir()


def audit_with_contract(text):
    Path("contracts/main.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return run_command("audit", "labels.csv", "--profile=manifest")


def evaluate_single_rule(rule):
    write_contract(rule)
    return pytest_datacourt.audit("labels.csv", profile="manifest").outcomes[0]


@pytest.mark.parametrize(
    ("text", "line", "hint"),
    [
        ("", 1, "empty"),
        ("# only a comment\n", 1, "empty"),
        ("datacourt: 1\nrules: []\n", 2, "no rules"),
        ("datacourt:\N{NO-BREAK SPACE}1\nrules: []\n", 2, "no-break space"),
        ("```yaml\ndatacourt: 1\n```\n", 1, "Markdown fence"),
        ("datacourt: 2\nrules: []\n", 1, "version"),
        ('rules:\n  - {metric: samples, op: ">", value: 1}\n', 1, "datacourt: 1"),
        ('datacourt: 1\nrule:\n  - {metric: samples, op: ">", value: 1}\n', 2, "Did you mean 'rules'?"),
        (HEADER + '  - metric: samples\n    op: ">"\n    valeu: 1\n', 5, "Did you mean 'value'?"),
        (HEADER + '  - metric: samples\n    op: ">"\n    value: 1\nseverity: warn\n', 6, "severity"),
        (HEADER + '  - metric: samples\n    op: ">"\n    value: 1\n  severity: warn\n', 6, "indent"),
        (HEADER + '  - metric: samples\n    op: ">"\n    value: 1\n    value: 2\n', 6, "value"),
        (HEADER + "  - metric: samples\n    op: >=\n    value: 1\n", 4, "quot"),
        (HEADER + "  - metric: samples\n    op: >\n    value: 1\n", 4, "quot"),
        (HEADER + '  - {metric: samples, op: ">"}\n', 3, "value"),
        (HEADER + '  - {metric: samples, op: ">", value: many}\n', 3, "many"),
        (HEADER + '  - {metric: samples, op: ">", value: 1, column: x}\n', 3, "takes no `column`"),
        (HEADER + "  - {metric: samples, op: includes, value: 1}\n", 3, "cannot be tested with"),
        (HEADER + '  - {metric: leakage_eval_fraction, op: "<=", value: 2}\n', 3, "2%"),
        (HEADER + '  - {metric: min_gap_seconds, op: "!=", value: .nan}\n', 3, "nan"),
        (HEADER + '  - {metric: debt_level, op: "<=", value: meh}\n', 3, "MODERATE"),
        (HEADER + '  - {metric: samples, op: ">", value: 1}\n' * 2, 4, "repeats the rule on line 3"),
    ],
)
def test_invalid_contract_reports_line_and_hint(text, line, hint):
    run = audit_with_contract(text)
    assert run.status == 2
    assert run.err.startswith(f"datacourt: contracts/main.yaml:{line}: ")
    assert hint in run.err


@pytest.mark.parametrize(
    "text",
    [
        HEADER + "  - " + "[" * 5000 + "]" * 5000,
        "datacourt: 1\na0: &a0 [x, x]\n"
        + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)),
        "datacourt: 1\nrules: &loop [*loop]\n",
        HEADER + "#" * (17 << 20),
    ],
    ids=["depth", "aliases", "cycle", "size"],
)
def test_yaml_over_a_limit_is_rejected(text):
    run = audit_with_contract(text)
    assert run.status == 2
    assert run.err.startswith("datacourt: contracts/main.yaml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_contract_loads_regardless_of_encoding_and_letter_case(encoding):
    text = 'datacourt: 1\r\nRules:\r\n\r\n  - {Metric: Samples, op: "==", value: 7, severity: ERROR}\r\n'
    assert audit_with_contract(text.encode(encoding)).status == 0


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(contract=st.sampled_from(SHIPPED_CONTRACTS), data=st.data())
def test_mutated_contract_never_raises(contract, data):
    text = contract.read_bytes()
    start = data.draw(st.integers(0, len(text)))
    fragments = st.sampled_from(
        [b"", b"\n", b"  ", b"- ", b": ", b"[", b"{", b"*a", b"&a ", b"!!set ", b'"', b"\xff", b"\0", b"? "]
    )
    run = audit_with_contract(
        text[:start] + data.draw(fragments) + text[start + data.draw(st.integers(0, 30)) :]
    )
    assert run.status in (1, 2)  # the dataset leaks


@pytest.mark.parametrize(
    ("rule", "value", "status"),
    [
        ('metric: leakage_eval_samples, op: "==", value: 3', 3, "met"),
        ('metric: leakage_eval_samples, op: "<", value: 3', 3, "broken"),
        ('metric: leakage_eval_samples, op: "<=", value: 1, splits: [train, test]', 1, "met"),
        ('metric: leakage_eval_samples, op: "<=", value: 1, splits: [Test]', 2, "broken"),
        ('metric: leakage_eval_fraction, op: ">=", value: 60%', 0.6, "met"),
        ('metric: leakage_eval_fraction, op: ">", value: 6e-1', 0.6, "broken"),
        ('metric: groups_across_splits, op: "!=", value: 0, column: OBJECT_ID', 3, "met"),
        (
            "metric: required_splits, op: includes, value: [Training, val]",
            ("train", "validation", "test"),
            "met",
        ),
        ('metric: preflight_status, op: "<=", value: ready with warnings', "BLOCKED", "broken"),
    ],
)
def test_operators_and_filters_determine_value_and_status(rule, value, status):
    outcome = evaluate_single_rule(rule)
    assert (outcome.value, outcome.status) == (value, status)


@pytest.mark.parametrize(
    ("rule", "reason"),
    [
        ('metric: duplicate_families, op: "==", value: 0', "opens no image"),
        (
            'metric: leakage_eval_samples, op: "==", value: 0, splits: [holdout], if_applicable: true',
            "nothing was checked",
        ),
        (
            'metric: groups_across_splits, op: "==", value: 0, column: objct_id, if_applicable: true',
            "'object_id'",
        ),
        ('metric: test_set_changes, op: "==", value: 0', "no base"),
    ],
)
def test_unmeasurable_rule_fails(rule, reason):
    outcome = evaluate_single_rule(rule)
    assert outcome.fails
    assert reason in outcome.value.reason


def test_inapplicable_rule_is_skipped_and_does_not_pass_alone():
    outcome = evaluate_single_rule('metric: duplicate_families, op: "==", value: 0, if_applicable: true')
    assert (outcome.status, outcome.fails) == ("left out", False)
    run = run_command("audit", "labels.csv", "--profile=manifest")
    assert run.status == 1
    assert "No contract rule was evaluated" in run.out


def test_rule_names_do_not_depend_on_position():
    rules = [
        'metric: samples, op: ">", value: 1',
        'metric: samples, op: "<", value: 9',
        'metric: samples, op: ">", value: 0, splits: [test]',
    ]

    def list_rule_names(ordered_rules):
        write_contract(*ordered_rules)
        return [
            outcome.rule.name for outcome in pytest_datacourt.audit("labels.csv", profile="manifest").outcomes
        ]

    assert (
        list_rule_names(rules)
        == list_rule_names(rules[::-1])[::-1]
        == ["samples[>1]", "samples[<9]", "samples[test]"]
    )


def test_unrelated_yaml_file_is_reported_and_ignored():
    Path("contracts/api.yaml").write_text("openapi: 3.1.0\npaths: {{ templated }}\n")
    run = run_command("audit", "labels.csv", "--profile=manifest")
    assert "contracts/api.yaml is not a contract, and was ignored." in run.out
    assert "Rules of <built-in>" in run.out


@pytest.mark.parametrize("contract", SHIPPED_CONTRACTS, ids=lambda path: path.stem)
def test_shipped_contract_loads_and_matches_the_schema(contract):
    assert run_command("audit", "labels.csv", "--profile=manifest", "--contracts", contract).err == ""
    schema = json.loads(run_command("metrics", "--format=schema").out)
    document = yaml.safe_load(contract.read_text(encoding="utf-8"))
    jsonschema.validate(document, schema)
    document["rules"][0]["metric"] = "misspelled"
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(document, schema)
