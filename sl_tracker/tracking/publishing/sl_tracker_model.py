"""The law as an MLflow pyfunc. This file is copied into each logged model and imported from there.

It uses only the public names of sl_tracker, since a later release may be the one that is installed. They are
imported late because the path to the model's own copy has to be set first.
"""

import sys
import warnings
from pathlib import Path
from typing import Any

import pandas as pd
from mlflow.exceptions import MlflowException

FIT_FILE = "fit.json"
SOURCE_FILE = "sl_tracker.zip"
WITHDRAWN_FILE = "withdrawn.txt"


class ServedLaw:
    """A model that takes the columns `params` and `tokens`, and gives the table of `Fit.predict`.

    Each of the law's further inputs may have a column too.
    MLflow's own `params` of a request, which have nothing to do with that column, may hold the `level`.
    """

    def __init__(self, path: Path) -> None:
        from sl_tracker import Fit

        self.fit = Fit.load(path)
        if (notice := path.with_name(WITHDRAWN_FILE)).exists():
            warnings.warn(f"This scaling law is withdrawn: {notice.read_text('utf-8')}", stacklevel=2)

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> pd.DataFrame:
        from sl_tracker import InputError

        try:
            # The signature has made a table of the input. It takes a mapping of lists of text for one row.
            runs = pd.DataFrame(model_input)
            sizes = (runs[name].explode().infer_objects() for name in ("params", "tokens"))
            at = {name: runs[name].explode() for name in self.fit.reference_inputs if name in runs}
            return self.fit.predict(*sizes, at=at, **(params or {}))
        except InputError as error:
            # The model server shows the caller an error's message only if the error is one of MLflow's own.
            raise MlflowException.invalid_parameter_value(str(error)) from None


def _load_pyfunc(data_path: str) -> ServedLaw:
    # The copy goes last on the path, so an installed sl_tracker wins and a serving image needs none.
    sys.path.append(str(Path(data_path, SOURCE_FILE)))
    return ServedLaw(Path(data_path, FIT_FILE))
