"""The gateway's frontend for the SDK. docs/sdk.md has the protocol and its limits."""

from tokenbus_gateway.sdk_server.server import serve_sdk

__all__ = ["serve_sdk"]
