"""The keys of analysis runs, of their model versions and of their experiments. See docs/formats.md."""

# Params, which nobody can edit.
NUMBER = "sl.number"
FINGERPRINT = "sl.fingerprint"
MEANING = "sl.meaning"
HEADLINE = "sl.headline"

# Tags of the run; the last two are on its model version too.
MODEL = "sl.model"
WARNINGS = "sl.warnings"
FOLLOWS = "sl.follows"
CHECKS = "sl.checks"
PASSED, FAILED = "passed", "failed"

# Tags about running trunks: where each stands, the ids of those off track, and a digest of their state.
WATCH = "sl.watch"
OFF_TRACK = "sl.off_track"
WATCHED = "sl.watched"

# On an experiment, followed by the model's name.
LATEST = "sl.latest_analysis."
NOTE = "mlflow.note.content"
