"""Hidden states on disk, in the layout that speculators trains from."""
