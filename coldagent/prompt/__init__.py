"""What is sent to the model, and how it is made to fit. Nothing here does I/O."""
