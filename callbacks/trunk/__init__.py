"""The run that every front end drives: its steps, its budgets, its log and its checkpoint."""
