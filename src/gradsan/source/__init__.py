"""From a site to the code that stands there, to show a line, spell a name or place an edit."""
