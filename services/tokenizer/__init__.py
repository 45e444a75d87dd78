"""The tokenizer service: HTTP, validation, chat templates and tokenizing."""
