"""Which group owns which Node: the join, its cache, and what a lookup costs."""
