"""Maps that make two domains' features alike, without labels."""
