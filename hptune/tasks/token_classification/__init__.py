"""The token classification task: a tag for each word, such as an entity type or a part of speech."""
