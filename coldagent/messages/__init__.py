"""LangChain messages: reading and rewriting them, and importing other programs' forms."""
