"""NeMo's configs, manifests and tarred sets."""
