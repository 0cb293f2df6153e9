"""The public functions, and the work of each subcommand. They wire the pipeline to the features."""
