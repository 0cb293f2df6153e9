"""Static analysis that finds dataset splits which bypass the split guard."""
