"""The kernel's side of `nodeops run`: an IPython extension that tells the runner how the work goes.

The runner decides the exit code from these reports. A notebook's own metadata calls an interrupted
cell completed, and an error's text does not say whether anything changed.
"""

from typing import Any

from nodeops.errors import NodeopsError
from nodeops.runner.record import ending
from nodeops.runner.terminal import silence_libraries

MIME = "application/vnd.nodeops.record+json"

_runners: list[Any] = []  # none under plain papermill or in JupyterLab


def report(**fields: object) -> None:
    """Set these fields of the record. `result` adds to what is there."""
    for shell in _runners:
        shell.display_pub.publish({MIME: fields})


def load_ipython_extension(shell: Any) -> None:
    def after_cell(cell: Any) -> None:
        if cell and isinstance(cell.error_in_exec, NodeopsError):
            report(**ending(cell.error_in_exec))

    _runners.append(shell)
    shell.events.register("post_run_cell", after_cell)
    silence_libraries()
