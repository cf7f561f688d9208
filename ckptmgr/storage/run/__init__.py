"""The verbs on a run in one store."""
