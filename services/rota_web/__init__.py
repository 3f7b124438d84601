"""The web service: REST, the cluster's metrics and the dashboard. A NATS client like any other."""
