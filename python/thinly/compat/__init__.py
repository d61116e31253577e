"""Stand-ins for the interfaces of other tools, over the native API."""
