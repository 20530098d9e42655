"""What a name, and a book, may do."""
