"""The arithmetic that strategies share: fitting weights into budgets, and predicting a step's time."""
