"""`datacourt init`: add a settings file, a contract, a workflow and initial waivers to a project."""

import shlex
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from pytest_datacourt.api.waive import add_waivers
from pytest_datacourt.config.loading import SETTINGS_FILE, find_settings_file
from pytest_datacourt.config.options import Options
from pytest_datacourt.core.audit import Audit
from pytest_datacourt.core.files import format_path, make_absolute, write_atomic
from pytest_datacourt.core.findings import get_result_or_none
from pytest_datacourt.core.runtime import Progress
from pytest_datacourt.core.text import format_count, format_list
from pytest_datacourt.errors import DatacourtError, InputError
from pytest_datacourt.history.git import get_user_name
from pytest_datacourt.manifest.formats.registry import DISCOVERABLE_SUFFIXES
from pytest_datacourt.manifest.model import Manifest
from pytest_datacourt.pipeline.audit import run_audit
from pytest_datacourt.pipeline.project import Project, open_project
from pytest_datacourt.scaffold.render import (
    find_installed_action,
    parse_action_source,
    render_contract,
    render_settings,
    render_workflow,
)
from pytest_datacourt.triage.model import PreflightIssueType

_CONTRACT_FILE = "contracts/dataset.yaml"
_WORKFLOW_FILE = ".github/workflows/dataset.yml"
_WAIVER_REASON = "Already in the dataset when the gate was adopted"
_DEFAULT_MANIFEST_STEMS = ("labels", "manifest", "metadata", "annotations")
_MANIFEST_DIRECTORY_PATTERNS = ("", "[!.]*/", "data*/*/")


class InitResult(Struct, frozen=True, kw_only=True):
    written_paths: tuple[Path, ...]
    kept_paths: tuple[Path, ...]  # files that existed and were not overwritten
    waived_count: int  # the number of findings that were waived
    manual_steps: tuple[str, ...]  # what the user must still do
    command: str  # the shell command that runs the gate
    audit: Audit  # under the new settings, contract and waivers


def initialize_project(
    root: Path,
    manifest: str | None,
    options: Options,
    *,
    source: str | None = None,
    waive_findings: bool = True,
    owner: str | None = None,
    force: bool = False,
    progress: Progress | None = None,
) -> InitResult:
    """Audit `manifest`, and write the files that the project at `root` lacks.

    `source` is where the workflow gets the action from. `force` overwrites the contract and the workflow,
    but never the settings file.

    With `waive_findings`, the current findings are waived in the name of `owner`. Unlike `scope: new`, a
    waiver also applies where there is no base: on a first push, after a force-push and in a local run.
    """
    repository_root = next((path for path in (root, *root.parents) if (path / ".git").exists()), root)
    action = parse_action_source(source) if source else find_installed_action(repository_root)
    settings_path = find_settings_file(root, options)
    contract_path, workflow_path = root / _CONTRACT_FILE, repository_root / _WORKFLOW_FILE
    if settings_path.exists() and any(options.get(name) for name in ("group", "profile", "image_root")):
        raise DatacourtError(
            f"{format_path(settings_path)} exists and is never overwritten: set these options in it"
        )
    project = open_project(root, options)
    manifest = manifest or project.settings.manifest or _find_manifest(root)
    initial_audit = run_audit(_disable_base_and_report(project), manifest, progress)
    _check_images_are_readable(initial_audit)
    existing_contracts = project.contracts.paths
    if not existing_contracts or (force and contract_path in existing_contracts):
        _require_evaluation_split(initial_audit.manifest)

    settings_manifest = project.settings.manifest if settings_path.exists() else manifest
    is_in_settings = settings_manifest is not None and make_absolute(settings_manifest) == make_absolute(
        manifest
    )
    workflow = render_workflow(
        initial_audit, manifest, repository_root, action, is_in_settings=is_in_settings
    )
    text_by_path = {
        settings_path: render_settings(initial_audit, manifest),
        contract_path: render_contract(initial_audit),
        workflow_path: workflow.text,
    }
    if existing_contracts and contract_path not in existing_contracts:
        del text_by_path[contract_path]
    written_paths = [path for path in text_by_path if not path.exists() or (force and path != settings_path)]
    kept_paths = [
        path for path in dict.fromkeys([*text_by_path, *existing_contracts]) if path not in written_paths
    ]
    for path in written_paths:
        write_atomic(path, text_by_path[path])

    # The other options are now in the settings file, from which later runs will read them.
    run_options: Options = {"cache": options.get("cache"), "workers": options.get("workers")}
    project = _disable_base_and_report(open_project(root, run_options))
    waivers_path, waived_count = Path(project.settings.waivers), 0
    # Only in a project without contracts, so that a second `init` cannot waive a new leak.
    if waive_findings and not existing_contracts and not waivers_path.exists():
        owner = (owner or "").strip() or get_user_name(root) or "unassigned"
        waived_count, _ = add_waivers(
            project, manifest, reason=_WAIVER_REASON, owner=owner, progress=progress
        )
    if waived_count:
        written_paths.append(waivers_path)
    manual_steps = workflow.manual_steps if workflow_path in written_paths else ()
    return InitResult(
        written_paths=tuple(written_paths),
        kept_paths=tuple(kept_paths),
        waived_count=waived_count,
        manual_steps=tuple(f"{format_path(workflow_path)}: {step}" for step in manual_steps),
        command="datacourt audit" if is_in_settings else shlex.join(["datacourt", "audit", manifest]),
        audit=run_audit(project, manifest, progress),
    )


def _disable_base_and_report(project: Project) -> Project:
    return replace(project, settings=replace(project.settings, base=None, report=None))


def _find_manifest(root: Path) -> str:
    """Return the only table near `root` that has a default name. Raise DatacourtError if there is not one."""
    candidates = sorted(
        path
        for stem in _DEFAULT_MANIFEST_STEMS
        for suffix in DISCOVERABLE_SUFFIXES
        for directory_pattern in _MANIFEST_DIRECTORY_PATTERNS
        for path in root.glob(f"{directory_pattern}{stem}{suffix}")
    )
    if len(candidates) != 1:
        hint = f" Candidates: {format_list(map(format_path, candidates))}" if candidates else ""
        raise DatacourtError(f"name the manifest, or the directory of images: datacourt init MANIFEST.{hint}")
    return str(candidates[0])


def _require_evaluation_split(manifest: Manifest) -> None:
    """Raise InputError if leakage cannot be counted in `manifest`, since its gate could only fail."""
    if len(manifest.split_order) > 1 or len(set(manifest.folds or ()) - {""}) > 1:
        return
    raise InputError(
        "has no evaluation split, so a gate could not count leaks. If one of its columns "
        f"({format_list(manifest.table)}) holds the split, name it in {SETTINGS_FILE}: "
        "columns: {split: NAME}. "
        "Otherwise create a split with `datacourt split`. Then run `datacourt init` again.",
        manifest.name,
    )


def _check_images_are_readable(audit: Audit) -> None:
    """Raise DatacourtError if unreadable images block preflight: waived, they would never be checked."""
    inventory = get_result_or_none(audit.inventory)
    if inventory and any(
        blocker.check is PreflightIssueType.UNREADABLE for blocker in audit.preflight.blockers
    ):
        hint = inventory.diagnosis or "fetch them, or give --image-root"
        raise DatacourtError(f"{format_count(len(inventory.unreadable), 'image')} cannot be read: {hint}")
