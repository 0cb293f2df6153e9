"""Label checks: a baseline classifier, its training dynamics and influence, and label error scores."""
