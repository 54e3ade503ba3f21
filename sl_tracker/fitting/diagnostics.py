"""What may be wrong with a fit, in plain words, each with what to do."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Diagnostic:
    name: str
    # A fit with a serious diagnostic should not be planned on.
    serious: bool
    finding: str
    advice: str

    @property
    def label(self) -> str:
        return "Warning" if self.serious else "Note"

    def __str__(self) -> str:
        return f"{self.finding} {self.advice}"
