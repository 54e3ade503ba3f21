"""One trunk and its budgets, under every front end."""
