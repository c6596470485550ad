"""What the commands do, apart from parsing and display. Only `bench` and `check` import torch themselves."""
