"""What all HTML pages have in common: their style, their charts, and how they are filled."""
