"""From evidence to ranked findings: postmortems of what happened, and checks of what holds now."""
