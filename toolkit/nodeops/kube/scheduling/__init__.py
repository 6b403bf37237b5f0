"""kube-scheduler's filters, as far as they can be worked out from the objects. `kube.fit` is the way in.

`needs` reads what a pod asks for, by `node_rules`, `pod_sets` and `storage`. A `simulation` holds the
cluster as it would be during a change, and tries one pod on one Node. `search` finds Nodes for many pods.
"""
