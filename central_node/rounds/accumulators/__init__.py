"""S22: how the updates of one cell become one `Aggregate`."""
