"""An account or a book, kept up to date from bars and from a broker's fills."""
