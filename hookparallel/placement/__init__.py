"""The placement table, its input forms and the planner: data and arithmetic, with no device needed."""
