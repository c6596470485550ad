"""What the commands do, apart from parsing and display. Outside `bench`, no module here imports torch itself."""
