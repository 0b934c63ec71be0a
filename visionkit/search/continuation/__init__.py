"""Jobs that continue from the weights of a parent run: updates and pruning."""
