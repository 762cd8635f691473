"""Tool calls as a constraint: the formats of each family, and the grammar of their arguments."""
