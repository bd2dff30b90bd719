"""From columns with one row a step to episodes, refusing what would break the guarantee."""
