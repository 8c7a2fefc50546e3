"""Objects, manifests and promotion, in a local folder or on S3."""
