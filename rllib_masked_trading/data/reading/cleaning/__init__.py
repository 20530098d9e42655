"""From rows of numbers to sound, adjusted bars."""
