"""Constants from the literature. Each set holds only for its own data, tokenizer and way of counting N."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Published:
    law: str
    coefficients: dict[str, float]
    count: str = "params"


PUBLISHED = {
    # Hoffmann et al. 2022, arXiv:2203.15556.
    "hoffmann": Published("chinchilla", {"E": 1.69, "A": 406.4, "B": 410.7, "alpha": 0.34, "beta": 0.28}),
    # Besiroglu et al. 2024, arXiv:2404.10102: the same runs, fitted to convergence.
    "besiroglu": Published(
        "chinchilla", {"E": 1.8172, "A": 482.01, "B": 2085.43, "alpha": 0.3478, "beta": 0.3658}
    ),
    # Kaplan et al. 2020, arXiv:2001.08361: ((6.4e13/N)^(0.076/0.103) + 1.8e13/D)^0.103.
    "kaplan": Published(
        "kaplan",
        {"E": 0.0, "A": 6.4e13 ** (0.076 / 0.103), "B": 1.8e13, "alpha": 0.076 / 0.103, "k": 0.103},
        "non_embedding_params",
    ),
    # The same paper's law in size alone, for unlimited data: (8.8e13/N)^0.076.
    "kaplan-params": Published(
        "params", {"E": 0.0, "A": 8.8e13**0.076, "alpha": 0.076}, "non_embedding_params"
    ),
    # Muennighoff et al. 2023, arXiv:2305.16264, on fresh data.
    "muennighoff": Published(
        "chinchilla",
        {
            "E": math.exp(0.6254804),
            "A": math.exp(6.255414),
            "B": math.exp(7.3049974),
            "alpha": 0.3526596,
            "beta": 0.3526596,
        },
    ),
}
