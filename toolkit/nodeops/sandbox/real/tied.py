"""Background programs that cannot outlive us."""

import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import IO

# The program keeps the shell's process ID. Beside it a subshell waits for our end of a pipe to close, which
# happens even if we are killed, and then ends their process group.
_TIED = 'exec 3<&0; (read _ <&3; kill -9 0) & exec "$@" 3<&-'


def start(
    command: Sequence[str], folder: Path, env: dict[str, str], output: IO[bytes] | int
) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        ["/bin/sh", "-c", _TIED, "sh", *command],
        cwd=folder,
        env=env,
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=subprocess.STDOUT,
        start_new_session=True,  # or Ctrl-C would take the cluster from a command that is cleaning up
    )


def stop(process: subprocess.Popen[bytes]) -> None:
    if process.stdin:
        process.stdin.close()
    process.wait()
