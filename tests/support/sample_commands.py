"""The commands that wrote the stored samples, and that must resume them."""

COMMON = ("model", "--prompts", "prompts.txt", "--raw", "--dtype", "float32", "--max-num-seqs", 2)
GENERATE = ("generate", *COMMON, "--max-tokens", 8, "--ignore-eos")
BATCH = (*GENERATE, "--drafter", "none")
DRAFT = (*GENERATE, "--drafter", "head", "--num-speculative-tokens", 2, "--trace")
EXTRACT = ("extract", *COMMON, "--max-tokens", 4, "--ignore-eos", "--drafter", "none", "--layers", "1,2")
RECIPE = '{"max_tokens": 12, "batch_tokens": 40, "vocab_size": 64, "head_dim": 16, "taps": [0, 1, 2], "top_k": 4}'
TRAIN = ("train", *COMMON, "--steps", 40, "--recipe", RECIPE)
PHRASES = ("train", *COMMON, "--method", "lookup", "--no-speed", "--recipe", '{"max_tokens": 12, "temperature": 0}')
REPORTS = {
    "bench.json": ("bench", *COMMON, "--limit", 2, "--max-tokens", 8, "--drafter", "head", "--json"),
    "row-costs.json": ("bench", "model", "--row-costs", "--json"),
    "check.json": ("check", *COMMON, "--limit", 2, "--max-tokens", 8, "--drafter", "head", "--diagnose", "--json"),
}
