"""The client's backend for a Kubernetes cluster. All of it needs only a namespace's `edit` role."""
