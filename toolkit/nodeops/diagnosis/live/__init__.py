"""What holds now: the answers of `why`, worked out from one snapshot with no further I/O."""
