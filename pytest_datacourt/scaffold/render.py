"""Render the settings file, the contract and the GitHub workflow for an audited dataset."""

import json
import math
import re
from collections.abc import Iterator
from importlib.metadata import distributions
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined
from msgspec import Struct

from pytest_datacourt.core.audit import Audit
from pytest_datacourt.core.files import make_absolute
from pytest_datacourt.core.findings import get_result_or_none
from pytest_datacourt.errors import DatacourtError
from pytest_datacourt.history.git import get_default_branch, is_any_ignored
from pytest_datacourt.manifest.formats.registry import get_table_format
from pytest_datacourt.manifest.model import TRAIN
from pytest_datacourt.manifest.paths import compute_relative_path, is_url

# Written where the action's repository is unknown. An owner is never guessed.
_ACTION_PLACEHOLDER = "OWNER/pytest-datacourt@REF"
_REPOSITORY = r"(?P<repository>[\w-]+/[\w.-]+?)(?:\.git)?"
_GITHUB_URL = rf"(?:git\+)?(?:https|ssh)://(?:[^/]*@)?github\.com/{_REPOSITORY}"


class Workflow(Struct, frozen=True):
    text: str
    manual_steps: tuple[str, ...]  # what the user must do before it can run


def render_settings(audit: Audit, manifest_path: str) -> str:
    root, image_root = Path(audit.root), audit.settings.image_root
    return _render_template(
        "settings",
        manifest=_format_relative_path(manifest_path, root),
        image_root=_format_relative_path(image_root, root) if image_root else None,
        profile=audit.settings.profile,
        groups=_list_group_columns(audit),
        has_groups=bool(audit.manifest.groups),
        id_like_columns=audit.manifest.id_like_columns,
    )


def render_contract(audit: Audit) -> str:
    # Declared splits may give the training split another name.
    required_splits = () if audit.settings.splits else (TRAIN,)
    return _render_template(
        "contract",
        metrics=audit.metrics,
        splits=list(dict.fromkeys([*required_splits, *audit.manifest.split_order])),
        groups=_list_group_columns(audit),
    )


def render_workflow(
    audit: Audit, manifest_path: str, repository_root: Path, action: str | None, *, is_in_settings: bool
) -> Workflow:
    """Render a workflow that uses `action`, or a placeholder if that is None.

    `is_in_settings` is whether the settings file names `manifest_path`, so that the workflow need not.
    """
    root, real_manifest_path = Path(audit.root), make_absolute(manifest_path).resolve()
    inputs = {}
    if root != repository_root:
        inputs["working-directory"] = _format_relative_path(root, repository_root)
    if not is_in_settings:
        inputs["manifest"] = _format_relative_path(manifest_path, root)
    if not real_manifest_path.is_relative_to(repository_root):
        inputs["base"] = "none"  # no commit has a version of this manifest
    if extras := _list_required_extras(audit):
        inputs["extras"] = ",".join(extras)
    needs_data = _is_outside_git(audit, real_manifest_path, repository_root)
    branch = get_default_branch(repository_root)
    text = _render_template(
        "workflow",
        action=action or _ACTION_PLACEHOLDER,
        is_placeholder=action is None,
        needs_data=needs_data,
        branches=[branch] if branch else ["main", "master"],
        inputs=inputs,
    )
    return Workflow(text, tuple(_iter_manual_steps(action, needs_data=needs_data)))


def parse_action_source(source: str) -> str:
    """Convert the value of --source to a workflow's `uses` value."""
    if re.fullmatch(r"\./[\w./-]*", source):
        return source
    for pattern in (_REPOSITORY, _GITHUB_URL):
        if match := re.fullmatch(rf"{pattern}@(?P<ref>[\w./-]+)", source):
            return f"{match['repository']}@{match['ref']}"
    raise DatacourtError(
        "--source must be OWNER/REPOSITORY@REF on GitHub, or ./DIRECTORY for a copy inside your repository"
    )


def find_installed_action(repository_root: Path) -> str | None:
    """Return the `uses` value for the installed package, from the origin that pip recorded (PEP 610).

    That is a commit on GitHub, or a directory below `repository_root`. For any other origin, return None.
    """
    distribution = next(iter(distributions(name="pytest-datacourt")), None)
    origin_json = distribution.read_text("direct_url.json") if distribution else None
    origin = json.loads(origin_json or "{}")
    url = origin.get("url", "")
    github_match = re.fullmatch(rf"{_GITHUB_URL}/?", url)
    if "vcs_info" in origin and github_match:
        return f"{github_match['repository']}@{origin['vcs_info']['commit_id']}"
    if "dir_info" in origin:
        directory = Path(url2pathname(urlsplit(url).path)).resolve()
        if directory.is_relative_to(repository_root):
            return "./" + "/".join(directory.relative_to(repository_root).parts)
    return None


def _render_template(name: str, **values: object) -> str:
    environment = Environment(
        loader=PackageLoader("pytest_datacourt.scaffold"),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["yaml"] = _format_yaml_value
    environment.filters["input"] = _format_workflow_input
    return environment.get_template(f"{name}.jinja").render(values)


def _format_yaml_value(value: object) -> str:
    """Return YAML that parses as the text of `value`. It is one line, so it is also safe in a comment."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_format_yaml_value, value))}]"
    style = None if str(value).isprintable() else '"'
    flow_sequence = yaml.safe_dump(
        [str(value)], default_style=style, default_flow_style=True, allow_unicode=True, width=math.inf
    )
    return flow_sequence.strip()[1:-1]


def _format_workflow_input(text: str) -> str:
    # A workflow evaluates `${{` even inside quotes.
    return _format_yaml_value(text.replace("${{", "${{ '${{' }}"))


def _format_relative_path(path: str | Path, start: Path) -> str:
    """Return `path` relative to `start`, so that it is valid in every checkout. A URL is unchanged.

    Symbolic links are not resolved: a checkout has the link, not its target.
    """
    return str(path) if is_url(str(path)) else compute_relative_path(make_absolute(path), start)


def _list_group_columns(audit: Audit) -> list[str]:
    """Return the group columns to declare, so that renaming one is an error and does not disable its check.

    A column that comes from the image files is left out: a run that opens no image does not have it.
    """
    manifest = audit.manifest
    from_images = set(manifest.derived) - set(audit.settings.derive)
    return [column for column in manifest.groups if column in manifest.table and column not in from_images]


def _list_required_extras(audit: Audit) -> list[str]:
    settings, manifest, inventory = audit.settings, audit.manifest, get_result_or_none(audit.inventory)
    is_required_by_extra = {
        "dicom": inventory is not None and any(image.format == "DICOM" for image in inventory.pictures),
        "models": settings.embedder in ("mobilenet", "dinov2") or settings.embedder.endswith(".onnx"),
        "remote": settings.allow_remote,
        "s3": any(location.startswith("s3://") for location in (manifest.image_root, *manifest.locations)),
    }
    extras = {extra for extra, is_required in is_required_by_extra.items() if is_required}
    extras.update(filter(None, (get_table_format(Path(file)).extra for file in set(manifest.files))))
    return sorted(extras)


def _is_outside_git(audit: Audit, real_manifest_path: Path, repository_root: Path) -> bool:
    """Return whether the manifest or the first image is outside the repository, or ignored by git."""
    image_root, first_location = audit.manifest.image_root, audit.manifest.locations[0]
    paths = [real_manifest_path]
    if audit.settings.profile.opens_images and not is_url(image_root) and not is_url(first_location):
        paths.append(Path(image_root, first_location).resolve())
    return not all(path.is_relative_to(repository_root) for path in paths) or is_any_ignored(
        repository_root, paths
    )


def _iter_manual_steps(action: str | None, *, needs_data: bool) -> Iterator[str]:
    if action is None:
        yield (
            f"replace {_ACTION_PLACEHOLDER} with the GitHub repository that you got pytest-datacourt from, "
            "and a commit or tag. Until then the workflow cannot start."
        )
    elif action.startswith("./") and action != "./":
        yield f"it runs the copy in {action}, so commit that directory or make it a submodule."
    if needs_data:
        yield "add a step that fetches the dataset, since git does not hold it."
