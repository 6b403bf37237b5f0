"""A stand-in for cluster-autoscaler: its status ConfigMap, events and log, and its two decisions."""
