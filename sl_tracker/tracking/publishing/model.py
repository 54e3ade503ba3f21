"""Saves a fit as a pyfunc model that holds no pickle."""

import shutil
import tempfile
import zipfile
from importlib.metadata import version
from pathlib import Path

import mlflow.pyfunc

import sl_tracker
from sl_tracker.tracking.publishing import sl_tracker_model as loader

# What `Fit.load` and `Fit.predict` import.
PACKAGES = ("fitting", "laws", "points")
REQUIREMENTS = ("numpy", "pandas", "scipy")


def save_model(fit_file: Path, folder: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "law")
        data.mkdir()
        shutil.copyfile(fit_file, data / loader.FIT_FILE)
        _zip_source(data / loader.SOURCE_FILE)
        # No signature: one of doubles would refuse integers, and one of longs would refuse 7e9.
        mlflow.pyfunc.save_model(
            folder,
            loader_module=Path(loader.__file__).stem,
            code_paths=[loader.__file__],
            data_path=str(data),
            pip_requirements=[f"{name}=={version(name)}" for name in REQUIREMENTS],
        )


def _zip_source(path: Path) -> None:
    """The model carries its code, so that serving it never asks an index for a package of our name."""
    root = Path(sl_tracker.__file__).parent
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for package in (".", *PACKAGES):
            for file in sorted((root / package).glob("*.py")):
                archive.write(file, file.relative_to(root.parent))
