"""Workers on Ray. Imported only when the settings ask for it."""
