"""Changes to a cluster. Each is shown as a plan first, and then applied.

There are three layers. A procedure is what a user asks for, and it turns the request into a list of steps.
A step is one of the few things that can be done. The engine reviews, stores and runs any list of steps, and
knows no procedure. `planner.py` is the way in.
"""
