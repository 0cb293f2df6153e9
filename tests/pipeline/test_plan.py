"""The plan of a run, and the intermediate results that it keeps."""

import pytest

from pytest_datacourt import Kind, Metric, NotAssessed
from pytest_datacourt.config.settings import Settings
from pytest_datacourt.core.findings import Stage
from pytest_datacourt.core.rules import Operator, Rule
from pytest_datacourt.pipeline.audit import run_pipeline
from pytest_datacourt.pipeline.plan import Intermediate, build_plan
from pytest_datacourt.pipeline.project import open_project
from tests.pipeline.helpers import encode_photos, write_dataset


@pytest.mark.parametrize("requires", [(), (Stage.CODE,), (Stage.PRIVACY,)])
def test_optional_stage_is_planned_only_if_a_metric_requires_it(project, requires):
    metric = Metric("custom", Kind.COUNT, "A plugin's metric.", lambda audit, query: 0, requires=requires)
    rule = Rule(name="custom", metric="custom", op=Operator.EQUAL, value=0, file="contract.yaml", line=1)
    plan = build_plan(Settings(), [rule], {"custom": metric}, code_root=project)
    assert plan.code_root == (project if Stage.CODE in requires else None)
    assert plan.scans_privacy == (Stage.PRIVACY in requires)


def test_intermediates_are_kept_only_on_request_and_images_are_read_once(project):
    manifest_path = write_dataset(encode_photos(24), encode_photos(8, first_seed=24))
    read_count = 0

    def count_reads(task, completed_count, total_count):
        nonlocal read_count
        read_count += task == "reading images" and completed_count == total_count

    audit, intermediates = run_pipeline(
        open_project(project, {}), manifest_path, count_reads, keep=Intermediate
    )
    assert (read_count, audit.inventory.decoded_count) == (1, 32)
    assert len(intermediates.descriptors) == len(intermediates.attributes) == 32
    assert len(intermediates.examples.rows) == 32

    _, intermediates = run_pipeline(open_project(project, {}), manifest_path)
    assert (intermediates.descriptors, intermediates.attributes) == (None, None)
    assert isinstance(intermediates.examples, NotAssessed)
