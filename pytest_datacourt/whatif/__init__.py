"""What-if experiments: the effect of dataset edits on the baseline classifier."""
