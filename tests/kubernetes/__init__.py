"""The manifests, applied to a cluster whose one node is a guest."""
