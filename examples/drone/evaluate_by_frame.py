"""A leaky evaluation: the folds are grouped by frame, but each tank appears in many frames."""

from model import crops, features, regressor
from sklearn.model_selection import GroupKFold, cross_val_predict

folds = GroupKFold(n_splits=4)
predictions = cross_val_predict(regressor, features, crops["fill_fraction"], groups=crops["src"], cv=folds)
print(f"mean absolute error {abs(predictions - crops['fill_fraction']).mean():.3f}")
