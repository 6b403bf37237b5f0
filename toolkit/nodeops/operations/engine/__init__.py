"""Reviews, stores and runs any list of steps. It knows no procedure and no particular step.

`propose.py` makes a plan, with `preflight.py` to judge it. `apply.py` takes the lock, judges it again and
hands it to `run_steps.py`. Every write on the way goes through `writes.py`.
"""
