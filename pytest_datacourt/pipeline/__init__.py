"""Orchestration of a run: open the project, build the plan, run the stages and evaluate the rules."""
