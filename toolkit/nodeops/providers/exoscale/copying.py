"""What a new nodepool takes from the one that it is to be like.

The rule is "every field that the create call accepts". The SDK ships Exoscale's OpenAPI document, which
says which those are, so a field that Exoscale adds is copied as soon as the SDK knows it. Until then the
plan names it.
"""

from typing import Any

from nodeops.kube.objects import Json

_GPU_PARTITIONS = "nvidia-mig-profiles"  # Each profile is for one model of GPU.


def copied_fields(model: Json, new_type: bool) -> tuple[Json, list[str]]:
    """The fields of a create call that copies `model`, and a note on each thing that it cannot copy."""
    from exoscale.api.v2 import api_spec

    create = api_spec["paths"]["/sks-cluster/{id}/nodepool"]["post"]
    accepted = create["requestBody"]["content"]["application/json"]["schema"]["properties"]
    shown = api_spec["components"]["schemas"]["sks-nodepool"]["properties"]
    given = {key: value for key, value in model.items() if value not in (None, "", [], {})}
    fields = {key: _as_input(value, accepted[key]) for key, value in given.items() if key in accepted}
    name, notes = model.get("name"), []
    if version := model.get("version"):
        notes.append(f"The version of {name} ({version}) is not copied: Exoscale chooses it for a new pool.")
    if unknown := [key for key in given if key not in accepted and not shown.get(key, {}).get("readOnly")]:
        notes.append(
            f"These settings of {name} are not copied, because the installed `exoscale` package cannot "
            f"send them: {', '.join(unknown)}."
        )
    if new_type and fields.pop(_GPU_PARTITIONS, None):
        notes.append(f"The {_GPU_PARTITIONS} of {name} are not copied, because the machine type differs.")
    if new_type and "deploy-target" in fields:
        notes.append(f"The deploy-target of {name} is copied, and must be able to run the new machine type.")
    return fields, notes


def _as_input(value: Any, schema: Json) -> Any:
    """A reply may describe another resource in full, where a request takes only its ID."""
    if "items" in schema:
        return [_as_input(item, schema["items"]) for item in value]
    return {"id": value.get("id")} if schema.get("$ref", "").endswith("-ref") else value
