"""The four interactive panels. Each is a thin shell over the views that runbooks and reports use.

Make one the last line of a cell. Where nobody is at the keyboard, as under papermill, it shows its static
view and starts nothing.
"""

from nodeops.views.widgets.evidence import PostmortemPanel as postmortem
from nodeops.views.widgets.following import MembershipPanel as membership
from nodeops.views.widgets.measuring import TimingPanel as lookup_latency
from nodeops.views.widgets.scaling import ScalePanel as scale

__all__ = ["lookup_latency", "membership", "postmortem", "scale"]
