"""Run a library that the speed benchmark compares with: python benchmarks/peers.py NAME MANIFEST"""

import csv
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory


def list_image_files(manifest: Path) -> list[Path]:
    with manifest.open(newline="", encoding="utf-8") as file:
        return [manifest.parent / row["path"] for row in csv.DictReader(file)]


def run_imagededup(manifest: Path) -> None:
    from imagededup.methods import PHash

    # imagededup reads one directory without subdirectories.
    with TemporaryDirectory() as directory:
        for row, file in enumerate(list_image_files(manifest)):
            Path(directory, f"{row}{file.suffix}").symlink_to(file)
        PHash(verbose=False).find_duplicates(image_dir=directory)


def run_cleanvision(manifest: Path) -> None:
    from cleanvision import Imagelab

    Imagelab(filepaths=list(map(str, list_image_files(manifest))), verbose=False).find_issues(verbose=False)


def run_pandas(manifest: Path) -> None:
    import pandas as pd

    print((pd.read_csv(manifest).groupby("patient_id")["split"].nunique() > 1).sum())


def run_pillow(manifest: Path) -> None:
    from PIL import Image

    def decode_file(file: Path) -> None:
        with Image.open(file) as image:
            image.load()

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(decode_file, list_image_files(manifest)))


PEERS = {
    "imagededup": run_imagededup,
    "cleanvision": run_cleanvision,
    "pandas": run_pandas,
    "pillow": run_pillow,
}

if __name__ == "__main__":
    PEERS[sys.argv[1]](Path(sys.argv[2]).resolve())
