"""One stand-in per provider, found by name: `<provider>.Cloud` is a `StandIn`."""
