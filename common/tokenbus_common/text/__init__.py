"""What the services that handle text must agree on: grammars and tool-call formats."""
