def check_drafters(s): pass
def build_drafter(*a): return None
