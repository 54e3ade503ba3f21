"""The law as an MLflow pyfunc. This file is copied into each logged model and imported from there.

It uses only the public names of sl_tracker, since a later release may be the one that is installed. They are
imported late because the path to the model's own copy has to be set first.
"""

import sys
from pathlib import Path
from typing import Any

import pandas as pd
from mlflow.exceptions import MlflowException

FIT_FILE = "fit.json"
SOURCE_FILE = "sl_tracker.zip"


class ServedLaw:
    """A model that takes the columns `params` and `tokens`, and gives the table of `Fit.predict`."""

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
            # The model server shows the caller an error's message only if the error is one of MLflow's own.
            raise MlflowException.invalid_parameter_value(str(error)) from None


def _load_pyfunc(data_path: str) -> ServedLaw:
    # The copy goes last on the path, so an installed sl_tracker wins and a serving image needs none.
    sys.path.append(str(Path(data_path, SOURCE_FILE)))
    return ServedLaw(Path(data_path, FIT_FILE))
