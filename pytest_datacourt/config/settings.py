"""The schema of `datacourt.yaml`. Each check defines its own section in its `model` module."""

import os
from enum import StrEnum
from typing import Annotated

from msgspec import Meta, Struct

from pytest_datacourt.checks.capture.model import HoldoutSettings
from pytest_datacourt.checks.code_scan.model import CodeSettings
from pytest_datacourt.checks.contamination.model import ContaminationSettings
from pytest_datacourt.checks.coverage.model import CoverageSettings
from pytest_datacourt.checks.duplicates.model import DuplicateSettings
from pytest_datacourt.checks.groups.model import GroupSettings
from pytest_datacourt.checks.labels.model import LabelSettings, LearningSettings
from pytest_datacourt.checks.leakage.model import SuspectSettings
from pytest_datacourt.checks.privacy.model import PrivacySettings
from pytest_datacourt.checks.quality.model import QualitySettings
from pytest_datacourt.checks.shortcuts.model import ShortcutSettings
from pytest_datacourt.core.redaction import Redaction
from pytest_datacourt.images.model import DEFAULT_EMBEDDER, EmbeddingSettings, ImageSettings
from pytest_datacourt.manifest.model import ManifestSettings
from pytest_datacourt.triage.model import DebtSettings, PreflightSettings, TriageSettings

FORMAT_VERSION = 1
MAX_DEFAULT_WORKERS = 8  # more threads mostly wait for the GIL

DiscountFactor = Annotated[float, Meta(gt=0, le=1)]


class Profile(StrEnum):
    """The set of stages to run. Each profile includes the previous one."""

    MANIFEST = "manifest"
    LEAKAGE = "leakage"
    FAST = "fast"
    DEEP = "deep"

    @property
    def opens_images(self) -> bool:
        return self is not Profile.MANIFEST

    @property
    def has_content_stages(self) -> bool:
        """Whether the profile runs the content stages, which fit the baseline classifier."""
        return self in (Profile.FAST, Profile.DEEP)


class ReviewSettings(Struct, frozen=True, kw_only=True):
    items: Annotated[int, Meta(ge=1)] = 50
    """The number of cases in the review queue, if neither `--items` nor `--minutes` is given."""
    minutes_per_case: Annotated[float, Meta(gt=0)] = 0.75
    """The estimated review time of one case, in minutes. It converts `--minutes` to a number of cases."""
    rare_discount: DiscountFactor = 0.6
    """The factor, from 0 to 1, on the queue score of a case that is probably rare but valid."""
    family_discount: DiscountFactor = 0.5
    """The factor, from 0 to 1, on the queue score of a case if the queue has one of its duplicates."""
    class_discount: DiscountFactor = 0.99
    """The factor, from 0 to 1, on the queue score of a case for each queued case of its class, up to ten."""


class WhatIfSettings(Struct, frozen=True, kw_only=True):
    penalty: Annotated[float, Meta(gt=0)] = 0.3
    """The L2 penalty of the classifier in an experiment. It is weaker than that of the audit's classifier,
    whose strong regularization would hide the cost of wrong labels."""
    refits: Annotated[int, Meta(ge=2)] = 20
    """The number of pairs of fits that estimate the training noise."""
    resamples: Annotated[int, Meta(ge=100)] = 1000
    """The number of bootstrap resamples of the evaluation rows, for the confidence interval."""


class Settings(ManifestSettings, frozen=True, kw_only=True):
    """All settings. Paths in the file are relative to its directory; `load_settings` makes them absolute."""

    format_version: int = FORMAT_VERSION
    """The version of the settings format."""
    manifest: Annotated[str | None, Redaction.KEEP] = None
    """The manifest of commands and functions that are called without one."""
    profile: Profile = Profile.FAST
    """The stages to run: `manifest` (opens no image), `leakage`, `fast` or `deep`."""
    embedder: Annotated[str, Redaction.KEEP] = DEFAULT_EMBEDDER
    """The source of image embeddings: `descriptor`, `mobilenet`, `dinov2`, an `.onnx` file or a plugin's."""
    contracts: Annotated[str | None, Redaction.KEEP] = None
    """A contract, or a directory of contracts. By default `contracts/`, or else the built-in contract."""
    base: Annotated[str | None, Redaction.KEEP] = None
    """The version to compare with: a git ref, another manifest or a saved `audit.json`."""
    references: Annotated[tuple[str, ...], Redaction.KEEP] = ()
    """Manifests or directories of other datasets, such as benchmarks, to search for copies of the images."""
    stamped: Annotated[tuple[str, ...], Redaction.KEEP] = ()
    """Documents, or glob patterns for them, whose leakage stamps must be up to date."""
    report: Annotated[str | None, Redaction.KEEP] = None
    """The directory to write the report to. By default no report is written."""
    cache: Annotated[str, Redaction.KEEP] = ".datacourt_cache"
    """The directory of the cache of per-image results."""
    waivers: Annotated[str, Redaction.KEEP] = "datacourt-waivers.yaml"
    """The file of waivers: the findings that are accepted and fail no rule."""
    ledger: Annotated[str, Redaction.KEEP] = "datacourt-ledger"
    """The directory of the ledger, which records review decisions and runs."""
    plugins: Annotated[tuple[str, ...], Redaction.KEEP] = ()
    """Plugins to load, as module names or paths of `.py` files."""
    workers: Annotated[int, Meta(ge=1, le=256)] | None = None
    """The number of threads. By default one per core, up to 8. It affects no result."""
    redact: bool = False
    """Whether to leave image paths, ids and previews out of every output."""
    show_pictures_from: Annotated[tuple[str, ...], Redaction.HIDE] = ()
    """Directories whose images a report may preview, in addition to the project and the image root."""

    images: ImageSettings = ImageSettings()
    """How image files are read."""
    embedding: EmbeddingSettings = EmbeddingSettings()
    """Options of the embedder, and precomputed embeddings or class probabilities."""
    holdout: HoldoutSettings = HoldoutSettings()
    """The required separation of the splits in capture time and location."""
    group_audit: GroupSettings = GroupSettings()
    """The check of the group ids themselves."""
    code: CodeSettings = CodeSettings()
    """The scan of the project's code for unguarded splits."""
    duplicates: DuplicateSettings = DuplicateSettings()
    """The detection of near duplicates."""
    contamination: ContaminationSettings = ContaminationSettings()
    """The comparison with the datasets in `references`."""
    suspects: SuspectSettings = SuspectSettings()
    """The search for similar images across splits."""
    quality: QualitySettings = QualitySettings()
    """The image quality check."""
    learning: LearningSettings = LearningSettings()
    """The baseline classifier, its training dynamics and the influence of training rows."""
    labels: LabelSettings = LabelSettings()
    """The detection of label errors."""
    shortcuts: ShortcutSettings = ShortcutSettings()
    """The search for image attributes that predict the label."""
    coverage: CoverageSettings = CoverageSettings()
    """The search for gaps in the coverage of the dataset."""
    privacy: PrivacySettings = PrivacySettings()
    """The privacy scan."""
    jury: TriageSettings = TriageSettings()
    """The triage of findings into cases for review."""
    debt: DebtSettings = DebtSettings()
    """The thresholds of the dataset's debt level."""
    preflight: PreflightSettings = PreflightSettings()
    """The conditions that block training."""
    review: ReviewSettings = ReviewSettings()
    """The review queue."""
    whatif: WhatIfSettings = WhatIfSettings()
    """What-if experiments."""

    @property
    def worker_count(self) -> int:
        """`workers` or, by default, the number of available cores up to MAX_DEFAULT_WORKERS."""
        core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return self.workers or min(core_count, MAX_DEFAULT_WORKERS)
