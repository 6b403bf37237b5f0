"""A throwaway cluster and cloud on loopback, for trying nodeops and for testing it."""

from nodeops.sandbox.sandbox import Sandbox, providers

__all__ = ["Sandbox", "providers"]
