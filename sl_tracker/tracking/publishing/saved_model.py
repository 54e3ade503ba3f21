"""Saves a fit as a pyfunc model that holds no pickle."""

import shutil
import tempfile
import warnings
import zipfile
from importlib.metadata import version
from pathlib import Path

import mlflow
import pandas as pd
from mlflow.models import ModelSignature
from mlflow.types.schema import AnyType, ColSpec, ParamSchema, ParamSpec, Schema

from sl_tracker.fitting.result import Fit
from sl_tracker.limits import DEFAULT_LEVEL

MODEL_FOLDER = "model"
# The loader looks for this file beside the fit.
WITHDRAWN_FILE = f"{MODEL_FOLDER}/data/law/withdrawn.txt"

# `Fit.load` and `Fit.predict` import these folders and these libraries.
_PACKAGES = ("effects", "fitting", "laws", "points", "sources")
_REQUIREMENTS = ("numpy", "pandas", "scipy")
# The loader is copied into the model and runs there, so this package never imports it.
_LOADER = Path(__file__).with_name("sl_tracker_model.py")


def save_model(fit_file: Path, folder: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings():
        # Given an example, MLflow would import the loader into this process to try it.
        warnings.filterwarnings("ignore", ".*An input example was not provided")
        data = Path(scratch, "law")
        data.mkdir()
        shutil.copyfile(fit_file, data / "fit.json")
        _zip_source(data / "sl_tracker.zip")
        mlflow.pyfunc.save_model(
            folder,
            loader_module=_LOADER.stem,
            code_paths=[str(_LOADER)],
            data_path=str(data),
            signature=_signature(Fit.load(fit_file)),
            pip_requirements=[f"{name}=={version(name)}" for name in _REQUIREMENTS],
        )


def _signature(fit: Fit) -> ModelSignature:
    """The inputs may have any type: doubles would refuse integers, longs 7e9, and either of them "7B"."""
    inputs = [
        ColSpec(AnyType(), name, required=name not in fit.reference_inputs)  # type: ignore[no-untyped-call]
        for name in ("params", "tokens", *fit.reference_inputs)
    ]
    forecast = fit.predict(fit.sample.params[:1], fit.sample.tokens[:1])
    outputs = [
        ColSpec("boolean" if pd.api.types.is_bool_dtype(column) else "double", str(name))
        for name, column in forecast.items()
    ]
    level = ParamSpec("level", "double", DEFAULT_LEVEL)
    return ModelSignature(Schema([*inputs]), Schema([*outputs]), ParamSchema([level]))


def _zip_source(path: Path) -> None:
    """Pack our code into the model, so that serving it never asks an index for a package of our name."""
    root = Path(__file__).parents[2]
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for package in (".", *_PACKAGES):
            for file in sorted((root / package).glob("*.py")):
                archive.write(file, file.relative_to(root.parent))
