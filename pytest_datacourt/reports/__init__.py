"""The outputs of an audit: terminal, JSON, CSV, JUnit, Markdown, GitHub annotations and HTML."""
