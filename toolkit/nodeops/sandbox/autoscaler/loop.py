"""The stand-in autoscaler's loop, and the picture of the cluster that each turn works from."""

from nodeops.sandbox.autoscaler.grow import Grower
from nodeops.sandbox.autoscaler.shrink import Shrinker
from nodeops.sandbox.autoscaler.status import Reporter
from nodeops.sandbox.autoscaler.turn import Turn
from nodeops.sandbox.standin import StandIn

SCAN_SECONDS = 0.25
MODES = ("off", "on", "ignores-cap", "never-scales-down")


class Autoscaler:
    def __init__(self, cloud: StandIn, reporter: Reporter, mode: str) -> None:
        self._cloud, self._reporter, self._mode = cloud, reporter, mode
        self._grower, self._shrinker = Grower(cloud, reporter), Shrinker(cloud, reporter)
        cloud.world.engine.every(SCAN_SECONDS, self._turn)

    def _turn(self) -> None:
        turn = Turn(self._cloud, self._reporter.managed() if self._reporter.running else {})
        if self._mode == "ignores-cap":
            turn.flags.pop("max-nodes-total", None)
        if self._mode == "never-scales-down":
            turn.flags["scale-down-enabled"] = "false"
        self._grower.run(turn)
        self._shrinker.run(turn, self._grower.last_growth)
