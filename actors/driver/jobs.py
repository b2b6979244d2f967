"""`t2spo train` as a job of its own: a process on this machine, or a Ray job."""

import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence

from t2spo_ray.errors import ConfigError


class LocalJob:
    """A run in a process here."""

    def __init__(self, arguments: Sequence[str]) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        # In its own session, or Ctrl-C would reach it twice: from the terminal, and from `stop`.
        self._process = subprocess.Popen(
            [sys.executable, "-u", "-m", "t2spo_ray", "train", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,
        )

    def succeeded(self) -> bool | None:
        status = self._process.poll()
        return None if status is None else status == 0

    def stop(self) -> None:
        self._process.terminate()

    def output(self) -> str:
        with self._log:
            self._log.seek(0)
            return self._log.read().decode(errors="replace")


class RayJob:
    """A run on the cluster whose dashboard is at `address`, with this folder as its working folder."""

    def __init__(self, address: str, arguments: Sequence[str]) -> None:
        from ray.job_submission import JobSubmissionClient

        command = shlex.join(["python", "-m", "t2spo_ray", "train", *arguments])
        try:
            self._client = JobSubmissionClient(address)
            self._id = self._client.submit_job(entrypoint=command, runtime_env={"working_dir": "."})
        except (OSError, RuntimeError, ValueError) as error:
            raise ConfigError(f"--address: cannot submit a job to {address}: {error}") from error

    def succeeded(self) -> bool | None:
        status = self._client.get_job_status(self._id)
        return status == "SUCCEEDED" if status.is_terminal() else None

    def stop(self) -> None:
        self._client.stop_job(self._id)

    def output(self) -> str:
        return self._client.get_job_logs(self._id)


TrainingJob = LocalJob | RayJob
"""`succeeded` is None until it has ended, `stop` asks it to save and end, and `output` is what it has printed."""
