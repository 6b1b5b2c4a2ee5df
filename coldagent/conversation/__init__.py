"""What is stored of a conversation (turns, calls, header), and how it is read and written."""
