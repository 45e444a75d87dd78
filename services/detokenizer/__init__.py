"""The detokenizer: text, stops, usage and the finish reason."""
