"""Helpers for a real git repository in the working directory."""

import subprocess

IDENTITY = ("-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")


def run_git(*arguments):
    return subprocess.run(["git", *IDENTITY, *arguments], check=True, capture_output=True, text=True).stdout


def commit_all(message="Change the dataset"):
    run_git("add", "--all")
    run_git("commit", "--quiet", "--allow-empty", "--message", message)
