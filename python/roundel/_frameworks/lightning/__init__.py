"""The estimator for Lightning modules, and the strategy that it trains with."""
