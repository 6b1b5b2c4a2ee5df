"""Building LangChain chat models from keys, and what differs between providers."""
