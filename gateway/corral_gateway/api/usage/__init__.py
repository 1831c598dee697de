"""The routes that tell who used what, and what is left of the budgets."""
