"""`backend="torch"`: the exact rule from plain torch operations, for any device."""
