"""Drills that prove an autoscaler works: plans like any other, with steps that add load and judge."""
