"""What is remembered and what is sent: windows, summaries, recall, preferences and redaction."""
