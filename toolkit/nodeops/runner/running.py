"""`nodeops run`: check the parameters, execute the notebook, and leave its record whatever happens."""

import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from nodeops.errors import Failed, NodeopsError
from nodeops.runner import kernel, stopping
from nodeops.runner.catalog import Notebook
from nodeops.runner.parameters import checked
from nodeops.runner.record import NOTEBOOK, REPORT, RunRecord, ending, now
from nodeops.runner.runbook import FOLDER_VARIABLE
from nodeops.runner.terminal import result, say


def run(notebook: Notebook, given: Iterable[tuple[str, str]], out: Path | None, as_json: bool = False) -> int:
    """Returns the exit code."""
    values = checked(notebook.name, notebook.parameters, given)
    unsaved = {"confirm": values["confirm"]} if "confirm" in values else {}
    values |= {"confirm": ""} if "confirm" in notebook.parameters else {}
    with stopping.on_signals() as stop:
        record = RunRecord(notebook.name, values, out)
        document = None
        try:
            document = _execute(notebook, values, unsaved, record, stop, as_json)
        except NodeopsError as error:
            record.update(ending(error))
        except OSError as error:
            record.update(ending(Failed(f"Cannot run a kernel: {error}", "Check that TMPDIR is writable.")))
        if not record.fields["error"]:
            previewed = record.fields["outcome"] == "previewed"
            record.update({"outcome": "previewed" if previewed else "done", "exit_code": 0})
        record.update({"finished": now()})
        _leave(record, document)
    if as_json:
        result(record)
    if record.fields["error"]:
        say(f"Error: {record.fields['error']}")
    return int(record.fields["exit_code"])


def _execute(
    notebook: Notebook,
    values: dict[str, Any],
    unsaved: dict[str, Any],
    record: RunRecord,
    stop: stopping.Stop,
    as_json: bool,
) -> Any:
    """The kernel boots while we import papermill."""
    # jsonschema would spend over a second building this optional grammar, for a format no notebook has.
    sys.modules.setdefault("rfc3987_syntax", None)  # type: ignore[arg-type]
    with kernel.started({FOLDER_VARIABLE: str(record.folder.resolve())}) as manager:
        from nodeops.runner.execution import Execution, prepared

        stop.interrupt = lambda: kernel.interrupt(manager)
        document = prepared(notebook, values)
        execution = Execution(document, manager, record, stop, sys.stderr if as_json else sys.stdout)
        execution.run(unsaved)
    return document


def _leave(record: RunRecord, document: Any) -> None:
    """Failing to write the record does not alter what happened to the cluster, or the exit code."""
    try:
        record.save()
        if document:
            from nodeops.views.report import of_run

            text = json.dumps(document, indent=1)
            (record.folder / NOTEBOOK).write_text(f"{text}\n", encoding="utf-8")
            (record.folder / REPORT).write_text(of_run(document, record.fields), encoding="utf-8")
            say(f"Report: {record.folder / REPORT}")
    except Exception as error:
        say(f"Warning: the record in {record.folder} is incomplete: {error}")
