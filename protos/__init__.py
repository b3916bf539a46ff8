"""The wire protocol. `./run protos` regenerates the modules from the .proto files."""
