"""`evaluate`: the scores of a model, or of somebody's predictions, on labelled images."""
