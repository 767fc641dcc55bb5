"""From a row's fields to a document or a conversation."""
