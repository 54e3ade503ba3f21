"""What the default's constants are chosen on: far more cases than the benchmark scores, in several kinds."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.studies import Split, all_studies, read_file, split_at

# How much each kind of case counts. The simulated kinds keep the priors from harming other domains.
KINDS = {
    "real": 0.6,
    "other metrics": 0.1,
    "few points": 0.15,
    "true form": 0.15,
    "wrong form": 0.1,
    "steep": 0.04,
}
Case = tuple[str, Split]


def tuning_cases(folder: Path) -> list[Case]:
    """Each case's `file` is the benchmark file that it derives from, so it is left out along with that."""
    random = np.random.default_rng(0)
    return [*_real(folder, random), *_other_metrics(folder), *_simulated(random)]


def _real(folder: Path, random: np.random.Generator) -> Iterator[Case]:
    for name, study, rows in all_studies(folder):
        seen = set()
        for shrink in (1, 3.1, 10.1, 31):
            smaller = rows[rows["flops"] <= rows["flops"].max() / shrink]
            for split in split_at(name, study, smaller, (10, 100, 3, 30)):
                if (shape := (len(split.known), len(smaller))) not in seen:
                    seen.add(shape)
                    yield "real", split
        for split in split_at(name, study, rows):
            for count in (8, 14):
                known = split.known.sample(count, random_state=random)
                if known["params"].nunique() >= 3:
                    yield "few points", replace(split, known=known)


def _other_metrics(folder: Path) -> Iterator[Case]:
    olmo, gadre, corpora, misfitting, curves, repeats = (
        read_file(folder, name)
        for name in ("olmo_ladder", "gadre", "loss_to_loss", "misfitting", "gemstones_curves", "datablations")
    )
    tables = [
        *(
            ("olmo_ladder", olmo.assign(loss=olmo[f"bpb_{task}"]))
            for task in ("mmlu", "hellaswag", "piqa", "arc_easy")
        ),
        ("gadre", gadre.assign(loss=1 - gadre["acc_mean17"])),
        ("gadre", gadre.assign(params=gadre["non_embedding_params"])),
        ("loss_to_loss", corpora.assign(loss=corpora["loss_c4"])),
        ("misfitting", misfitting.assign(params=misfitting["params_no_embed"])),
        ("gemstones", curves[(curves["step"] // 477).isin([2, 4, 8, 16, 32, 64, 128, 174])]),
        ("porian", read_file(folder, "porian_curves")),
        ("datablations", repeats[(repeats["epochs"] <= 1) & ~repeats["variant"].isin(["opt", "opt2"])]),
    ]
    for name, table in tables:
        for study, rows in table.groupby("study"):
            yield from (("other metrics", each) for each in split_at(name, study, rows))


def _simulated(random: np.random.Generator) -> Iterator[Case]:
    def study(kind: str, law: Callable, noise: float) -> Iterator[Case]:
        """`law` takes N and D in units of the smallest run's."""
        side = random.integers(6, 12)
        n, d = (axis.ravel() for axis in np.meshgrid(np.geomspace(1, 300, side), np.geomspace(1, 300, side)))
        rows = pd.DataFrame({"run": n.astype(str), "params": 2e7 * n, "tokens": 1e9 * d, "loss": law(n, d)})
        rows["flops"] = 6 * rows["params"] * rows["tokens"]
        for split in split_at("simulated", kind, rows, [10]):
            noisy = split.known["loss"] * np.exp(random.normal(0, noise, len(split.known)))
            yield kind, replace(split, known=split.known.assign(loss=noisy))

    def coupled(floor: float, exponents: tuple[float, float]) -> Callable:
        (alpha, beta), k = np.exp(random.uniform(*np.log(exponents), 2)), random.choice([1, 1, 0.5])
        balance = random.lognormal(0, 0.5)
        return lambda n, d: floor + ((balance * n**-alpha) ** (1 / k) + d ** (-beta / k)) ** k

    for _ in range(24):
        yield from study(
            "true form", coupled(random.choice([0, 0.2, 1, 3]), (0.1, 0.8)), random.choice([0.002, 0.01])
        )
    wrong_forms = (
        lambda n, d: 0.6 * n**-0.08 + 0.25 * n**-0.2 * d ** (-0.55 * n**-0.1),
        lambda n, d: 1.2 + 1.05 * n**-0.2 + 0.95 * d**-0.2 + 0.2 * d**-0.8 + 0.15 * n**-0.8,
        lambda n, d: 1.6 + 1.2 * n**-0.33 + d**-0.33 + 0.45 * (n * d) ** -0.12,
    )
    for law in wrong_forms:
        for noise in (0.001, 0.001, 0.004, 0.004):
            yield from study("wrong form", law, noise)
    for _ in range(16):
        # An error rate, which levels off at chance for the smallest runs.
        law, floor = coupled(0, (0.3, 0.8)), random.choice([0.003, 0.02, 0.06])
        yield from study(
            "steep", lambda n, d, f=law, e=floor: e + 0.9 / (1 + 1 / f(n, d)), random.choice([0.005, 0.02])
        )
