"""The controls of a panel, as plain HTML forms.

An ipywidgets field keeps its value in the widget's state, which can be saved with the notebook. What is
typed or pasted here lives only in the page, and reaches the kernel as a message that is not kept.
"""

from collections.abc import Iterable

from markupsafe import Markup

from nodeops.errors import InputError
from nodeops.views.markup import Child, tag

Fields = dict[str, str]  # a ticked box is present, and an unticked one is not


def form(action: str, *controls: Child, on_edit: str | None = None, disabled: bool = False) -> Markup:
    """Submitting it calls the panel's `on_<action>`, and editing it calls `on_<on_edit>`."""
    inside = tag("fieldset", controls, disabled=disabled)
    return tag(
        "form",
        inside,
        data_action=action,
        data_edit=on_edit,
        method="dialog",
        autocomplete="off",
        novalidate=True,
    )


def field(label: Child, name: str, value: object = None, **attributes: str | int) -> Markup:
    shown = None if value is None else str(value)
    box = tag("input", name=name, value=shown, spellcheck="false", **attributes)
    return tag("label.field", tag("span", label), box)


def choice(label: str, name: str, options: Iterable[str], chosen: object) -> Markup:
    items = (tag("option", option, value=option, selected=option == chosen) for option in options)
    return tag("label.field", tag("span", label), tag("select", items, name=name, aria_label=label))


def tick(label: str, name: str, ticked: bool, hint: str | None = None) -> Markup:
    return tag("label.tick", tag("input", type="checkbox", name=name, checked=ticked), label, title=hint)


def submit(label: str, kind: str = "primary") -> Markup:
    return tag(f"button.{kind}", label)


def button(label: str, action: str, value: str = "") -> Markup:
    """It calls `on_<action>` with the field `value`, and sends no form."""
    return tag("button", label, type="button", data_action=action, value=value)


def whole(fields: Fields, name: str) -> int:
    text = fields.get(name, "").strip()
    try:
        return int(text)
    except ValueError:
        raise InputError(f"The {name} must be a whole number{f', not {text!r}' if text else ''}") from None


def flag(name: str, value: object) -> bool:
    """Papermill passes `-p name false` as a string, which would count as true."""
    if not isinstance(value, bool):
        raise InputError(f"`{name}` must be True or False, not {value!r}")
    return value
