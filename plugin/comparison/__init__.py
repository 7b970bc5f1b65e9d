"""Training one model in several arms, attacking each, and reporting the results."""
