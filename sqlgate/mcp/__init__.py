"""An MCP server that is an ordinary client of the gate. It holds one agent's credential, and no other authority."""
