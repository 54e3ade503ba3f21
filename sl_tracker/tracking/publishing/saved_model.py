"""Saves a fit as a pyfunc model that holds no pickle."""

import shutil
import tempfile
import zipfile
from importlib.metadata import version
from pathlib import Path

import mlflow

# `Fit.load` and `Fit.predict` import these folders and these libraries.
_PACKAGES = ("fitting", "laws", "points")
_REQUIREMENTS = ("numpy", "pandas", "scipy")
# The loader is copied into the model and runs there, so this package never imports it.
_LOADER = Path(__file__).with_name("sl_tracker_model.py")


def save_model(fit_file: Path, folder: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "law")
        data.mkdir()
        shutil.copyfile(fit_file, data / "fit.json")
        _zip_source(data / "sl_tracker.zip")
        # There is no signature: one of doubles would refuse integers, and one of longs would refuse 7e9.
        mlflow.pyfunc.save_model(
            folder,
            loader_module=_LOADER.stem,
            code_paths=[str(_LOADER)],
            data_path=str(data),
            pip_requirements=[f"{name}=={version(name)}" for name in _REQUIREMENTS],
        )


def _zip_source(path: Path) -> None:
    """Pack our code into the model, so that serving it never asks an index for a package of our name."""
    root = Path(__file__).parents[2]
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for package in (".", *_PACKAGES):
            for file in sorted((root / package).glob("*.py")):
                archive.write(file, file.relative_to(root.parent))
