"""A guarded evaluation: every fold is checked against the manifest before it is used."""

from model import MANIFEST, SETTINGS, crops, features, regressor
from sklearn.model_selection import GroupKFold, cross_val_predict

from pytest_datacourt import GuardedSplitter

folds = GuardedSplitter(GroupKFold(n_splits=4), MANIFEST, config=SETTINGS)
predictions = cross_val_predict(regressor, features, crops["fill_fraction"], groups=crops["scene"], cv=folds)
print(f"mean absolute error {abs(predictions - crops['fill_fraction']).mean():.3f}")
