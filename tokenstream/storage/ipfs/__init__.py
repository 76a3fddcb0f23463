"""ipfs://CID/path through gateways that need not be trusted."""
