"""The notations that users write: JSON, YAML, pointers, patterns and regular expressions."""
