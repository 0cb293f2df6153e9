"""The settings file, the options of a run, and how the two are combined."""
