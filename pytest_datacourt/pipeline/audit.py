"""The entry points that run the pipeline: a full audit, or the leakage stages alone."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path

from msgspec.structs import asdict, replace

from pytest_datacourt.checks.capture.model import NearestDistance
from pytest_datacourt.config.settings import Profile
from pytest_datacourt.contracts.evaluate import evaluate_rule
from pytest_datacourt.contracts.guarantees import count_unchecked_leaks
from pytest_datacourt.core.audit import NO_DOCUMENTS, Assessment, Audit, StageResults
from pytest_datacourt.core.files import format_path
from pytest_datacourt.core.findings import Cause, NotAssessed, get_result_or_none, run_guarded
from pytest_datacourt.core.rules import Outcome
from pytest_datacourt.core.runtime import Progress, disable_gc
from pytest_datacourt.errors import DatacourtError
from pytest_datacourt.history.waivers import read_waivers
from pytest_datacourt.images.cache import Cache, open_cache
from pytest_datacourt.manifest.model import Manifest
from pytest_datacourt.manifest.read import ManifestSource, read_manifest
from pytest_datacourt.pipeline.history import (
    CurrentRun,
    add_history,
    compute_metrics,
    find_loosening,
    load_base,
)
from pytest_datacourt.pipeline.plan import AuditPlan, Intermediate, Intermediates, build_plan
from pytest_datacourt.pipeline.project import Project
from pytest_datacourt.pipeline.stages import run_stages, run_triage
from pytest_datacourt.review.decisions import get_review_statuses
from pytest_datacourt.review.ledger import read_ledger
from pytest_datacourt.scoring.model import StaleStamp
from pytest_datacourt.scoring.stamps import find_stale_stamps, make_stamp
from pytest_datacourt.triage.model import Rewording, format_explanation, verify_rewording

# Planning a repair adds a third to a manifest-only run, which is too much for a hint on a large manifest.
_MAX_ROWS_FOR_REPAIR_ESTIMATE = 250_000


@contextmanager
def open_session(project: Project) -> Iterator[Cache]:
    """Open the image cache, and disable garbage collection and warnings until the block ends."""
    cache_directory = Path(project.settings.cache) if project.settings.profile.opens_images else None
    with disable_gc(), warnings.catch_warnings(action="ignore"), open_cache(cache_directory) as image_cache:
        yield image_cache


def load_manifest(project: Project, source: "ManifestSource | None") -> Manifest:
    """Read `source` or, if it is None, the manifest that the settings name."""
    return read_manifest(_resolve_source(project, source), project.settings)


def run_audit(project: Project, source: "ManifestSource | None", progress: Progress | None = None) -> Audit:
    """Audit `source` and evaluate the project's rules. No report is written."""
    audit, _ = run_pipeline(project, source, progress)
    return audit


def run_pipeline(
    project: Project,
    source: "ManifestSource | None",
    progress: Progress | None = None,
    *,
    keep: Iterable[Intermediate] = (),
) -> tuple[Audit, Intermediates]:
    """Like `run_audit`, but also return the intermediate results in `keep`."""
    rules, catalog = project.load_rules(), project.catalog
    plan = build_plan(
        project.settings,
        rules,
        catalog,
        code_root=project.code_root,
        keep=keep,
        find_plugin_embedder=lambda name: project.plugins.hook.datacourt_embedder(name=name),
    )
    settings = plan.settings
    project = replace(project, settings=settings)
    waivers = read_waivers(Path(settings.waivers))
    review_statuses = get_review_statuses(read_ledger(Path(settings.ledger)))

    with open_session(project) as image_cache:

        def assess_manifest(manifest: Manifest, plan: AuditPlan) -> tuple[Assessment, Intermediates]:
            results, intermediates = run_stages(manifest, plan, image_cache, progress)
            return run_triage(results, project.root, review_statuses), intermediates

        manifest = load_manifest(project, source)
        assess_current = cache(partial(assess_manifest, manifest, plan))
        base = None
        if settings.base:
            # The base is loaded first, so that an unavailable one stops the run before any image is read.
            run = CurrentRun(
                project=project,
                rules=rules,
                manifest=manifest,
                plan=plan,
                assess_manifest=lambda manifest, plan: assess_manifest(manifest, plan)[0],
                get_assessment=lambda: assess_current()[0],
            )
            base = load_base(run, _resolve_source(project, source))

        # Each of these steps runs metrics, which read what the previous steps have added.
        assessment, intermediates = assess_current()
        assessment = replace(assessment, stale_stamps=_check_stamps(assessment, project))
        if waivers or base or settings.report:
            assessment = add_history(assessment, rules, catalog, waivers, base)
        assessment = replace(assessment, metrics=compute_metrics(assessment, catalog))
        outcomes = tuple(evaluate_rule(rule, catalog[rule.metric], assessment) for rule in rules)

        notes = [
            f"{format_path(path)} is not a contract, and was ignored." for path in project.contracts.ignored
        ]
        audit = Audit(
            **asdict(assessment),
            outcomes=outcomes,
            rewordings=_collect_rewordings(assessment, project),
            loosened=find_loosening(assessment, project, rules, base) if base else (),
            unchecked_leak_count=count_unchecked_leaks(assessment, outcomes, catalog),
            rows_to_move=_estimate_repair_size(assessment, outcomes),
            options=project.options,
            notes=(*notes, *base.notes) if base else tuple(notes),
        )
    return audit, intermediates


def restrict_to_leakage(project: Project) -> Project:
    """Return `project` with the gaps that its rules declare, and no work beyond the leakage profile's."""
    plan = build_plan(project.settings, project.load_rules(), project.catalog, code_root=project.code_root)
    profile = Profile.LEAKAGE if project.settings.profile.opens_images else Profile.MANIFEST
    settings = replace(plan.settings, profile=profile, base=None, report=None, references=(), stamped=())
    return replace(project, settings=settings)


def run_leakage_stages(
    project: Project,
    manifest: Manifest,
    image_cache: Cache,
    progress: Progress | None = None,
    *,
    keep: Iterable[Intermediate] = (),
) -> tuple[StageResults, Intermediates]:
    """Find the related rows of `manifest`, for a `project` from `restrict_to_leakage`. No rule is evaluated.

    Raises DatacourtError if a stage that relates rows crashed, because its relations would be missing.
    """
    plan = build_plan(project.settings, (), project.catalog, code_root=project.code_root, keep=keep)
    results, intermediates = run_stages(manifest, plan, image_cache, progress)
    for result in (results.captures, results.leakage, results.duplicates):
        if isinstance(result, NotAssessed) and result.cause is Cause.FAILURE:
            raise DatacourtError(result.reason)
    return results, intermediates


def _resolve_source(project: Project, source: "ManifestSource | None") -> ManifestSource:
    if source is not None:
        return source
    if project.settings.manifest is None:
        raise DatacourtError("no manifest was given, and the settings name none")
    return project.settings.manifest


def _check_stamps(results: StageResults, project: Project) -> tuple[StaleStamp, ...] | NotAssessed:
    documents, root = project.settings.stamped, project.code_root
    if not documents:
        return NO_DOCUMENTS
    return run_guarded(
        "the stamps", lambda: find_stale_stamps(documents, make_stamp(results, root), root, results.manifest)
    )


def _estimate_repair_size(results: StageResults, outcomes: Sequence[Outcome]) -> int | None:
    """Return the number of rows that `datacourt split --repair` would move, if a rule fails and rows leak."""
    leakage = get_result_or_none(results.leakage)
    failures = [outcome for outcome in outcomes if outcome.fails]
    if not failures or leakage is None or len(results.manifest) > _MAX_ROWS_FOR_REPAIR_ESTIMATE:
        return None
    violates_gap = any(
        outcome.findings and isinstance(outcome.findings[0], NearestDistance) for outcome in failures
    )
    if not (leakage.leaks or results.rule_column_crossings or violates_gap):
        return None
    from pytest_datacourt.splitting.plan import count_rows_to_move

    rules = [outcome.rule for outcome in outcomes]
    return get_result_or_none(run_guarded("the repair", lambda: count_rows_to_move(results, rules)))


def _collect_rewordings(assessment: Assessment, project: Project) -> dict[int, Rewording]:
    """Return the plugins' rewording of each case's explanation, by the case's first row."""
    hook = project.plugins.hook.datacourt_reword
    if not hook.get_hookimpls() or isinstance(assessment.cases, NotAssessed):
        return {}
    rewordings = {}
    for case in assessment.cases:
        original_text = format_explanation(case)
        text = run_guarded("a plugin's rewording", partial(hook, case=case, explanation=original_text))
        if isinstance(text, NotAssessed):
            raise DatacourtError(text.reason)
        if text:
            rewordings[case.rows[0]] = verify_rewording(text, original_text)
    return rewordings
