"""The forecast benchmark's cases, and how a forecast is scored."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

FILES = (
    *("chinchilla", "delphi", "gadre", "gemstones", "ladder"),
    *("loss_to_loss", "misfitting", "olmo_ladder", "optimizers", "porian"),
)
REACHES = (10, 100)
LEVELS = (0.5, 0.8, 0.95)
GIVEN = ["run", "params", "tokens", "flops", "loss"]


@dataclass(frozen=True)
class Split:
    file: str
    study: str
    reach: float
    known: pd.DataFrame
    targets: pd.DataFrame


def read_file(folder: Path, name: str) -> pd.DataFrame:
    table = pd.read_csv(folder / f"{name}.csv", dtype={"params": float, "tokens": float, "flops": float})
    return table[~table["epoch_excluded"]] if "epoch_excluded" in table else table


def all_studies(folder: Path, files: Sequence[str] = FILES) -> Iterator[tuple[str, str, pd.DataFrame]]:
    """The file, the name and the rows of each study."""
    for name in files:
        for study, rows in read_file(folder, name).groupby("study"):
            yield name, str(study), rows


def splits(folder: Path, files: Sequence[str] = FILES, reaches: Sequence[float] = REACHES) -> Iterator[Split]:
    for study in all_studies(folder, files):
        yield from split_at(*study, reaches)


def clip_splits(folder: Path) -> Iterator[Split]:
    return splits(folder, ["clip"], (3, 10))


def delphis_own_split(folder: Path) -> Split:
    """The authors' IsoFLOP runs, and their largest held-out run."""
    rows = read_file(folder, "delphi")
    known, target = rows.loc[~rows["holdout"], GIVEN], rows.nlargest(1, "flops")[GIVEN]
    return Split("delphi", "delphi", 300, known, target)


def split_at(
    file: str, study: str, rows: pd.DataFrame, reaches: Sequence[float] = REACHES
) -> Iterator[Split]:
    """Targets are the rows above a third of the largest compute; the known rows end a reach lower."""
    top = rows["flops"].max()
    for reach in reaches:
        if is_a_ladder(known := rows.loc[rows["flops"] <= top / (3 * reach), GIVEN]):
            yield Split(file, study, reach, known, rows.loc[rows["flops"] > top / 3, GIVEN])


def is_a_ladder(rows: pd.DataFrame) -> bool:
    return len(rows) >= 9 and rows["params"].nunique() >= 3 and rows["flops"].max() >= 8 * rows["flops"].min()


def score(split: Split, forecast_at: Callable[[float], pd.DataFrame | None]) -> dict[str, object]:
    """`forecast_at` gives the targets' loss, low and high at a level, or None if it has no such level."""
    observed, scores = split.targets["loss"].to_numpy(), {}
    for level in LEVELS:
        if (forecast := forecast_at(level)) is not None:
            loss, low, high = (np.asarray(forecast[name]) for name in ("loss", "low", "high"))
            outside = np.maximum(low - observed, 0) + np.maximum(observed - high, 0)
            scores[f"inside {level:.0%}"] = np.mean(outside == 0)
    # The widest level came last.
    return {
        **{"file": split.file, "study": split.study, "reach": split.reach},
        "error": np.mean(np.abs(loss / observed - 1)),
        "bias": np.mean(loss / observed - 1),
        "width": np.mean((high - low) / observed),
        "interval score": np.mean((high - low + 40 * outside) / observed),
        **scores,
    }


def by_file(scores: pd.DataFrame) -> pd.DataFrame:
    return scores.drop(columns="study").groupby(["reach", "file"]).mean()


def overall(scores: pd.DataFrame) -> pd.DataFrame:
    """Averaged over rows, then studies, then files. Over files, the width's mean is geometric."""
    files = by_file(scores)
    return files.groupby("reach").mean().assign(width=np.exp(np.log(files["width"]).groupby("reach").mean()))


def print_percent(title: str, table: pd.DataFrame) -> None:
    print(f"{title}, in percent:\n{(100 * table).round(2).to_string()}\n")
