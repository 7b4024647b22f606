"""What every layer shares: ranges, types, names, the catalog of a checkpoint, errors and reports."""
