"""The pages, and the APIs behind them: for members, for staff and for signing in."""
