"""The law as an MLflow pyfunc. This file is copied into each logged model and imported from there."""

import sys
from pathlib import Path
from typing import Any

import pandas as pd
from mlflow.exceptions import MlflowException

FIT_FILE = "fit.json"
SOURCE_FILE = "sl_tracker.zip"


class Law:
    """Takes columns `params` and `tokens`; gives the table of `Fit.predict`."""

    def __init__(self, path: Path) -> None:
        from sl_tracker import Fit

        self.fit = Fit.load(path)

    def predict(self, model_input: Any) -> pd.DataFrame:
        from sl_tracker import InputError

        runs = pd.DataFrame(model_input) if isinstance(model_input, list) else model_input
        try:
            if not isinstance(runs, dict | pd.DataFrame) or not {"params", "tokens"} <= set(runs):
                raise InputError("the law takes a table with the columns params and tokens")
            return self.fit.predict(runs["params"], runs["tokens"])
        except InputError as error:
            # The model server passes on the words of MLflow's own errors only.
            raise MlflowException.invalid_parameter_value(str(error)) from None


def _load_pyfunc(data_path: str) -> Law:
    # Last on the path: an installed sl_tracker wins, and a serving image needs none.
    sys.path.append(str(Path(data_path, SOURCE_FILE)))
    return Law(Path(data_path, FIT_FILE))
