"""The features and the regressor that predict a tank's fill fraction from a crop."""

from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from sklearn.neighbors import KNeighborsRegressor

EXAMPLE_DIRECTORY = Path(__file__).parent
MANIFEST = EXAMPLE_DIRECTORY / "labels.csv"
SETTINGS = EXAMPLE_DIRECTORY / "datacourt.yaml"


def load_thumbnail(file_name: str) -> np.ndarray:
    with Image.open(EXAMPLE_DIRECTORY / "images" / file_name) as crop:
        return np.asarray(crop.resize((8, 8)), float).ravel()


crops = pd.read_csv(MANIFEST)
features = np.array([load_thumbnail(file_name) for file_name in crops["path"]])
regressor = KNeighborsRegressor(3)
