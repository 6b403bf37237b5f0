"""A cluster's state at one moment: reading it, saving it, loading it, and comparing two."""
