"""A kernel that is this very interpreter, whatever kernelspecs the user has installed."""

import os
import signal
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from jupyter_core.utils import run_sync

NAME = "python3"
_LONGEST_SOCKET_FOLDER = 70  # a Unix socket's whole path may have about 100 bytes
_ARGUMENTS = [
    "--HistoryManager.enabled=False",
    "--InteractiveShellApp.extensions=nodeops.runner.channel",
    "--InteractiveShellApp.reraise_ipython_extension_failures=True",
]


class OwnKernelOnly(KernelSpecManager):
    """With nowhere to look for kernelspecs, Jupyter falls back on the running interpreter."""

    def _kernel_dirs_default(self) -> list[str]:
        return []


@contextmanager
def started(variables: Mapping[str, str]) -> Iterator[Any]:
    """A kernel that is still booting. It has a session of its own, so only we can signal it.

    It ends itself within a second of our death. The user's IPython start-up files are not run.
    """
    with tempfile.TemporaryDirectory(prefix="nodeops-") as folder, Path(folder, "log").open("wb") as log:
        sockets = sys.platform != "win32" and len(os.fsencode(folder)) <= _LONGEST_SOCKET_FOLDER
        manager = AsyncKernelManager(
            kernel_name=NAME,
            kernel_spec_manager=OwnKernelOnly(),
            connection_file=str(Path(folder, "kernel.json")),
            transport="ipc" if sockets else "tcp",
        )
        env = {**os.environ, **variables, "IPYTHONDIR": folder}
        run_sync(manager.start_kernel)(extra_arguments=_ARGUMENTS, env=env, stdout=log, stderr=log)
        try:
            yield manager
        finally:
            run_sync(manager.shutdown_kernel)(now=True)


def interrupt(manager: Any) -> None:
    """Safe in a signal handler, which Jupyter's own coroutine is not."""
    if sys.platform == "win32":
        from jupyter_client.win_interrupt import send_interrupt

        send_interrupt(manager.provisioner.process.win32_interrupt_event)
    else:
        os.killpg(manager.provisioner.pid, signal.SIGINT)
