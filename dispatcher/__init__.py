"""Says who computes what: a state machine, with gRPC and a journal as shells round it."""
