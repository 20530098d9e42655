"""From files, as vendors and people save them, to checked bars."""
