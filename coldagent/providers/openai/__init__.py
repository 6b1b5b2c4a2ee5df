"""Our subclass of `ChatOpenAI`, which also reads what compatible servers send."""
