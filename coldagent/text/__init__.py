"""Working on plain text: splitting it into words for search, and removing secrets from it."""
