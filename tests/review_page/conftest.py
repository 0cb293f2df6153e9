from tests.review.projects import photos, pottery, project  # noqa: F401
