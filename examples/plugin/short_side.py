"""A custom metric: the shortest image side, so that a rule can reject images that are too small."""

from pytest_datacourt import Audit, Kind, Metric, hookimpl, need


def measure_min_short_side(audit: Audit, query: object) -> int:
    # If the profile opens no images, `need` makes the metric not measurable.
    return min(min(image.width, image.height) for image in need(audit.inventory).pictures)


@hookimpl
def datacourt_metrics() -> list[Metric]:
    return [Metric("min_short_side", Kind.COUNT, "The shortest side of any image.", measure_min_short_side)]
