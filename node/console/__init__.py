"""The web console, the REST API, health and metrics."""
