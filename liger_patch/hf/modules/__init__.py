"""The replacement forwards. Each asks the plan, and then runs our code or the stock code."""
