"""Runbooks: what they share, how they are run and recorded, and how Kubernetes schedules them."""

from nodeops.runner.runbook import Runbook

__all__ = ["Runbook"]
