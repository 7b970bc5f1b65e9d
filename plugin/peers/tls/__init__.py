"""Links between sites: gRPC streams with mutual TLS, which outlast a cut."""
