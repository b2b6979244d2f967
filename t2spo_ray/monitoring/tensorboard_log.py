"""Logs to TensorBoard, through the run folder's store, so that it also works in S3."""

import io
import time

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from t2spo_ray.runs.folder import RunFolder
from t2spo_ray.types import Metrics

FOLDER = "tensorboard"
PREFIX = "events.out.tfevents.t2spo."


class TensorBoardLog:
    """A new event file that begins with all of `metrics.jsonl`. It replaces the last, which may have undone rounds."""

    def __init__(self, run: RunFolder) -> None:
        self._store = run.store
        self._name = f"{FOLDER}/{PREFIX}{time.time_ns()}"
        for name in run.store.names(FOLDER):
            if name.startswith(PREFIX):
                run.store.remove(f"{FOLDER}/{name}")
        run.store.write(self._name, b"".join(map(_record, run.metrics())))

    def log(self, metrics: Metrics) -> None:
        """Add a round's metrics."""
        self._store.append(self._name, _record(metrics))


def _record(metrics: Metrics) -> bytes:
    values = [Summary.Value(tag=key, simple_value=value) for key, value in metrics.items() if key != "round"]
    event = Event(wall_time=time.time(), step=int(metrics["round"]), summary=Summary(value=values))
    content = io.BytesIO()
    RecordWriter(content).write(event.SerializeToString())
    return content.getvalue()
