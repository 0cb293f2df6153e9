"""`audit.json`: the whole audit in machine-readable form. A later run can use it as its base.

Records are dumped with `asdict`, so their field names are part of the format.
"""

from collections.abc import Iterable
from typing import Any, get_args

import msgspec
from msgspec.structs import asdict, fields

from pytest_datacourt.checks.leakage.model import Leak
from pytest_datacourt.config.loading import compute_settings_digest, to_portable_dict
from pytest_datacourt.core.audit import AUDIT_FORMAT_VERSION, Audit
from pytest_datacourt.core.findings import CheckResult, Finding, NotAssessed, get_result_or_none
from pytest_datacourt.core.headline import format_headline
from pytest_datacourt.core.rules import Outcome
from pytest_datacourt.history.model import describe_loosening
from pytest_datacourt.reports.redaction import redact_record
from pytest_datacourt.reports.terminal import get_result_name
from pytest_datacourt.triage.model import ReviewItem, format_explanation

JsonObject = dict[str, Any]


def render_audit_json(audit: Audit) -> bytes:
    manifest, preflight = audit.manifest, audit.preflight
    inventory, leakage, suspects = (
        get_result_or_none(audit.inventory),
        get_result_or_none(audit.leakage),
        get_result_or_none(audit.suspects),
    )
    document = {
        "format_version": AUDIT_FORMAT_VERSION,
        "passed": audit.passed,
        "unchecked_leaks": audit.unchecked_leak_count,
        "loosened": [asdict(change) | {"text": describe_loosening(change)} for change in audit.loosened],
        "headline": format_headline(audit),
        "manifest": {
            "name": manifest.name,
            "rows": len(manifest),
            "columns": manifest.columns,
            "groups": list(manifest.groups),
        },
        "manifest_sha256": manifest.sha256,
        "metrics": audit.metrics,
        "preflight": {
            "status": preflight.status,
            "blockers": [blocker.format_message(manifest) for blocker in preflight.blockers],
            "warnings": [warning.format_message(manifest) for warning in preflight.warnings],
            "not_checked": [f"{name}: {result.reason}" for name, result in preflight.not_checked.items()],
            "override": preflight.override,
        },
        "rules": [_dump_outcome(outcome, audit) for outcome in audit.outcomes],
        "routes_checked": leakage.routes_checked if leakage else [],
        "leaks": [_dump_leak(leak, audit) for leak in leakage.leaks] if leakage else [],
        "suspects": [_dump_leak(suspect, audit) for suspect in suspects.rows] if suspects else [],
        "families": _dump_families(audit),
        "unreadable": _dump_findings(inventory.unreadable, audit) if inventory else [],
        "cases": [_dump_case(case, audit) for case in get_result_or_none(audit.cases) or ()],
        "stages": _dump_stages(audit),
        "not_assessed": audit.not_assessed(),
        "waivers": audit.waivers,
        "notes": [*manifest.notes, *audit.notes],
        "images_decoded": inventory.decoded_count if inventory else 0,
        "timings": audit.timings,
        "algorithms": audit.algorithms,
        "settings": to_portable_dict(redact_record(audit.settings, audit.settings), audit.root),
        "settings_sha256": compute_settings_digest(to_portable_dict(audit.settings, audit.root)),
        "snapshot": audit.snapshot,
    }
    return _encode_document(document)


def render_error_json(message: str) -> bytes:
    """Return the `audit.json` of a run that did not complete."""
    return _encode_document({"format_version": AUDIT_FORMAT_VERSION, "passed": False, "error": message})


def _encode_document(document: JsonObject) -> bytes:
    return msgspec.json.format(msgspec.json.encode(document, enc_hook=_encode_partition), indent=1) + b"\n"


def _encode_partition(value: object) -> str:
    """A `Partition` is a subclass of str, which msgspec does not encode."""
    if not isinstance(value, str):
        raise NotImplementedError(f"cannot encode {type(value).__name__} as JSON")
    return str(value)


def _dump_common_fields(finding: Finding, audit: Audit) -> JsonObject:
    """Return the keys that every type of finding has."""
    file, line = finding.get_location(audit.manifest) or (None, 0)
    return {
        "path": audit.manifest.paths[finding.rows[0]] if file and finding.rows else None,
        "file": file,
        "line": line or None,
        "text": finding.format_message(audit.manifest),
        "evidence": finding.evidence,
        "waived": audit.suppressions.is_waived(finding),
        "in_base": audit.suppressions.is_in_base(finding),
    }


def _dump_findings(findings: Iterable[Finding], audit: Audit) -> list[JsonObject]:
    return [asdict(finding) | _dump_common_fields(finding, audit) for finding in findings]


def _dump_outcome(outcome: Outcome, audit: Audit) -> JsonObject:
    findings = outcome.findings if outcome.fails or outcome.warns else ()
    return asdict(outcome.rule) | {
        "status": outcome.status,
        "result": get_result_name(outcome),
        "observed": get_result_or_none(outcome.value),
        "reason": outcome.value.reason if isinstance(outcome.value, NotAssessed) else None,
        "findings": [_dump_common_fields(finding, audit) for finding in findings],
        "waived": outcome.waived,
        "inherited": outcome.inherited,
    }


def _dump_leak(leak: Leak, audit: Audit) -> JsonObject:
    partner_paths = (audit.manifest.paths[row] for match in leak.ties for row in match.partners)
    return _dump_common_fields(leak, audit) | {
        "split": leak.side,
        "routes": list(dict.fromkeys(match.route for match in leak.ties)),
        "with": list(dict.fromkeys(partner_paths)),
    }


def _dump_families(audit: Audit) -> list[JsonObject]:
    paths, duplicates, leakage = (
        audit.manifest.paths,
        get_result_or_none(audit.duplicates),
        get_result_or_none(audit.leakage),
    )
    if not duplicates:
        return []
    risk_by_family_id = {family.value: family.risk for family in leakage.families} if leakage else {}
    return [
        {
            "id": family.id,
            "members": [paths[row] for row in family.rows],
            "risk": risk_by_family_id.get(family.id),
            "conflicting_labels": family.conflicting_labels,
            "is_chain": family.is_chain,
            "lineage": [
                asdict(link) | {"path": paths[link.row], "source_path": paths[link.source]}
                for link in family.lineage
            ],
        }
        for family in duplicates.families
    ]


def _dump_case(case: ReviewItem, audit: Audit) -> JsonObject:
    fields = asdict(case)
    del fields["leaks"]  # they are listed at the top level
    rewording = audit.rewordings.get(case.rows[0])
    return fields | {
        "path": audit.manifest.paths[case.rows[0]],
        "evidence": case.evidence,
        "reasons": [
            asdict(reason) | {"party": reason.spec.polarity, "evidence": reason.spec.evidence}
            for reason in case.reasons
        ],
        "explanation": format_explanation(case),
        "rewording": asdict(rewording) | {"evidence": rewording.evidence} if rewording else None,
    }


def _dump_stages(audit: Audit) -> JsonObject:
    """Dump each field of `audit` whose type is a `CheckResult`, as None if the stage has no result."""
    stages = {"annotations": _dump_field(get_result_or_none(audit.annotations), audit)}
    for field in fields(audit):
        field_types = get_args(field.type) or [field.type]
        if any(isinstance(member, type) and issubclass(member, CheckResult) for member in field_types):
            result = get_result_or_none(getattr(audit, field.name))
            stages[field.name] = None if result is None else _dump_check_result(result, audit)
    return stages


def _dump_check_result(result: CheckResult, audit: Audit) -> JsonObject:
    values = {name: value for name, value in asdict(result).items() if name not in result.per_row_fields}
    return {"evidence": result.evidence} | {name: _dump_field(value, audit) for name, value in values.items()}


def _dump_field(value: Any, audit: Audit) -> Any:
    """Add the common fields to a tuple of findings. Return any other value unchanged."""
    contains_findings = isinstance(value, tuple) and value and isinstance(value[0], Finding)
    return _dump_findings(value, audit) if contains_findings else value
