"""What the tests of sending share."""

import time

from sl_tracker.tracking.spool.recorder import Point, Recorder


def point(budget=1000, loss=2.5, **more):
    return Point(budget, budget // 10, 1e6, budget, 6e6 * budget, loss, **more)


def recorder_for(store, **options):
    return Recorder(**{"experiment": store.experiment, "tracking_uri": store.uri, **options})


def finish(recorder, *points):
    """Record the points, close the recorder, and give its state."""
    for each in points:
        recorder.point(each)
    recorder.close()
    return recorder.state_dict()


def eventually(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def synced(cli, *words):
    result = cli("sync", "--json", *words)
    assert (result.code, result.json["problems"]) == (0, [])
    return result.json
