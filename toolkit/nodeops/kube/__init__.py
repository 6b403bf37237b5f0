"""Kubernetes access: the fields we read, a small client, and a watch."""
