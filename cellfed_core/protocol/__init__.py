"""The wire protocol: protobuf messages, framing and payload encoding."""
