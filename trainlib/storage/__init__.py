"""A session's directory on a disk or in a bucket: paths, locks and atomic commits of bytes."""
