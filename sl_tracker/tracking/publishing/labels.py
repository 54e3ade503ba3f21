"""The tags of analysis runs, of their model versions and of their experiments. See docs/formats.md."""

MODEL = "sl.model"
NUMBER = "sl.number"
FOLLOWS = "sl.follows"
FINGERPRINT = "sl.fingerprint"
MEANING = "sl.meaning"
CHECKS = "sl.checks"
PASSED, FAILED = "passed", "failed"
# The names of the serious warnings: failed checks, drift, a trunk off track.
WARNINGS = "sl.warnings"

# The running trunks: a digest of their latest evaluations, where each stands, and the ids of those off track.
WATCHED = "sl.watched"
WATCH = "sl.watch"
OFF_TRACK = "sl.off_track"

# On an experiment, followed by the model's name.
LATEST = "sl.latest_analysis."
NOTE = "mlflow.note.content"
