"""The plan of a run: all the work that the settings, the rules and the calling command require."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any

from msgspec import Struct
from msgspec.structs import replace

from pytest_datacourt.checks.capture.holdout import apply_rule_gaps
from pytest_datacourt.config.settings import Profile, Settings
from pytest_datacourt.contracts.catalog import Catalog
from pytest_datacourt.core.audit import NO_MODELS
from pytest_datacourt.core.findings import NotAssessed, Result, Stage, run_guarded
from pytest_datacourt.core.rules import Rule
from pytest_datacourt.core.runtime import Progress, ignore_progress
from pytest_datacourt.images.model import Measure
from pytest_datacourt.triage.cases import is_privacy_scan_enabled

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from pytest_datacourt.checks.labels.examples import Examples


class Intermediate(Enum):
    """A large intermediate result, which the pipeline discards unless the plan keeps it."""

    DESCRIPTORS = auto()
    ATTRIBUTES = auto()
    EXAMPLES = auto()


class Intermediates(Struct, frozen=True, kw_only=True):
    """The intermediate results in `AuditPlan.keep`. The others, and those the profile lacks, are defaults."""

    descriptors: "NDArray[Any] | None" = None  # one entry per image of the inventory
    attributes: "NDArray[Any] | None" = None  # one entry per image of the inventory
    examples: "Examples | NotAssessed" = NO_MODELS  # the features and labels of the baseline classifier


class AuditPlan(Struct, frozen=True, kw_only=True):
    """The work of one pass. `settings.profile` selects the stages, and the other fields add optional work."""

    settings: Settings  # with the holdout gaps that the rules declare
    rule_group_columns: tuple[str, ...]  # to check across splits, even if they are not group columns
    rule_holdout_columns: tuple[str, ...]  # to check inside bursts, in addition to `holdout.columns`
    code_root: Path | None  # the directory to scan for unguarded splits; None skips the scan
    scans_privacy: bool
    draws_coverage_map: bool
    profiles_dataset: bool  # compute `dna` even in a profile without content stages
    keep: frozenset[Intermediate]
    find_plugin_embedder: Callable[[str], Measure | None] | None


def build_plan(
    settings: Settings,
    rules: Sequence[Rule],
    catalog: Catalog,
    *,
    code_root: Path,
    keep: Iterable[Intermediate] = (),
    find_plugin_embedder: Callable[[str], Measure | None] | None = None,
) -> AuditPlan:
    """Resolve `settings` and the `Metric.requires` of each rule into the plan of one pass."""

    def select_rules(stage: Stage) -> list[Rule]:
        return [rule for rule in rules if stage in catalog[rule.metric].requires]

    def collect_columns(stage: Stage) -> tuple[str, ...]:
        return tuple(dict.fromkeys(rule.query.column for rule in select_rules(stage) if rule.query.column))

    return AuditPlan(
        settings=replace(settings, holdout=apply_rule_gaps(settings.holdout, rules)),
        rule_group_columns=collect_columns(Stage.WATCHED),
        rule_holdout_columns=collect_columns(Stage.HOLDOUT),
        code_root=code_root if select_rules(Stage.CODE) else None,
        scans_privacy=is_privacy_scan_enabled(settings) or bool(select_rules(Stage.PRIVACY)),
        # These two only add to the report and the comparison: no finding, metric or case depends on them.
        draws_coverage_map=settings.report is not None or settings.profile is Profile.DEEP,
        profiles_dataset=bool(settings.report or settings.base),
        keep=frozenset(keep),
        find_plugin_embedder=find_plugin_embedder,
    )


class StageRunner:
    """Runs stage functions, and records the duration and the algorithm version of each."""

    def __init__(self, progress: Progress | None = None) -> None:
        self.timings: dict[str, float] = {}
        self.algorithms: dict[str, str] = {}
        self.progress = progress or ignore_progress

    def run(
        self, stage_name: str, version: str, compute: Callable[[], Result | NotAssessed]
    ) -> Result | NotAssessed:
        """Return the result of `compute`, or a NotAssessed if it raises."""
        with self.time_stage(stage_name):
            result = run_guarded(f"the {stage_name} stage", compute)
        if not isinstance(result, NotAssessed):
            self.algorithms[stage_name] = version
        return result

    @contextmanager
    def time_stage(self, stage_name: str) -> Iterator[None]:
        self.progress(stage_name, 0, None)
        start_time = perf_counter()
        yield
        self.timings[stage_name] = round(perf_counter() - start_time, 4)
