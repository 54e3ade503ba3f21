"""The forecast benchmark's cases, and how a forecast is scored."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

FILES = ("chinchilla", "gadre", "gemstones", "ladder", "loss_to_loss", "misfitting", "olmo_ladder", "porian")
REACHES = (10, 100)
GIVEN = ["run", "params", "tokens", "flops", "loss"]


@dataclass(frozen=True)
class Split:
    file: str
    study: str
    reach: float
    known: pd.DataFrame
    targets: pd.DataFrame
    everything: pd.DataFrame


def read_file(folder: Path, name: str) -> pd.DataFrame:
    table = pd.read_csv(folder / f"{name}.csv", dtype={"params": float, "tokens": float, "flops": float})
    return table[~table["epoch_excluded"]] if "epoch_excluded" in table else table


def all_studies(folder: Path) -> Iterator[tuple[str, str, pd.DataFrame]]:
    """The file, the name and the rows of each study."""
    for name in FILES:
        for study, rows in read_file(folder, name).groupby("study"):
            yield name, str(study), rows


def splits(folder: Path) -> Iterator[Split]:
    for study in all_studies(folder):
        yield from split_at(*study)


def split_at(
    file: str, study: str, rows: pd.DataFrame, reaches: Sequence[float] = REACHES
) -> Iterator[Split]:
    """Targets are the rows above a third of the largest compute; the known rows end a reach lower."""
    top = rows["flops"].max()
    for reach in reaches:
        known = rows.loc[rows["flops"] <= top / (3 * reach), GIVEN]
        is_wide = known["params"].nunique() >= 3 and known["flops"].max() >= 8 * known["flops"].min()
        if len(known) >= 15 and is_wide:
            yield Split(file, study, reach, known, rows.loc[rows["flops"] > top / 3, GIVEN], rows[GIVEN])


def score(split: Split, forecast: pd.DataFrame) -> dict[str, object]:
    columns = (forecast[name].to_numpy() for name in ("loss", "low", "high"))
    scores = score_arrays(split.targets["loss"].to_numpy(), *columns)
    return {"file": split.file, "study": split.study, "reach": split.reach} | scores


def score_arrays(
    observed: np.ndarray, loss: np.ndarray, low: np.ndarray, high: np.ndarray, penalty: float = 40
) -> dict[str, float]:
    outside = np.maximum(low - observed, 0) + np.maximum(observed - high, 0)
    return {
        "error": np.mean(np.abs(loss / observed - 1)),
        "coverage": np.mean(outside == 0),
        "interval score": np.mean((high - low + penalty * outside) / observed),
    }


def by_file(scores: pd.DataFrame) -> pd.DataFrame:
    return scores.drop(columns="study").groupby(["reach", "file"]).mean()


def overall(scores: pd.DataFrame) -> pd.DataFrame:
    """Averaged over rows, then studies, then files."""
    return by_file(scores).groupby("reach").mean()
