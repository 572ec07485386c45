"""The Kubernetes back end."""
