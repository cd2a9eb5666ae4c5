"""The head's roster and seats, Ray's node table, and operators' orders."""
