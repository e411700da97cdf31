"""What the two papers' experiments need: data sets, their splits, crops and baselines."""
