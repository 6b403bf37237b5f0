"""A Kubernetes API in pure Python: an object store, its HTTP face, and the few controllers a drain needs."""
