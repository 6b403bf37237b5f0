"""A seeded simulation of changes, with an adversary that acts between any two calls.

One seed gives one schedule: a small cluster of one provider, a few requests, and what goes wrong meanwhile.
The real engine, SDKs and stand-ins all run, but in one thread, in virtual time and without sockets. So a
schedule takes a fraction of a second, and its seed repeats it.

It knows the library only by its public API, and expects no particular output. It holds what happens in the
sandbox to five invariants, which `invariants.py` states. `excuses.py` has the only exceptions to them.

    PYTHONPATH=tests python -m simulation --seeds 0:2000 --jobs 2
    PYTHONPATH=tests python -m simulation --seeds 17 --reads
"""
