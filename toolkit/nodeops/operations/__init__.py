"""Changes: each is a plan of a few kinds of step, shown first and then run by the one `apply`."""
