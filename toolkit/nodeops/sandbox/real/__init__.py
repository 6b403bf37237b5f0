"""The real Kubernetes control plane, as child processes on loopback."""
