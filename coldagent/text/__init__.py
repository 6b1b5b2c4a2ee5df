"""Plain text: its words, what is known of languages, and redaction."""
