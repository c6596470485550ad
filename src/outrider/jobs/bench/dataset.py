"""The benchmark's built-in prompts, which a model wrote for it, and the grouping of prompts into tasks."""

from outrider.text.prompt_files import PromptRow

_MT_BENCH = ("writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities")

ARTICLE = (
    "The town of Marlow Creek reopened its footbridge on Saturday, fourteen months after a spring flood tore away two "
    "of its three spans. The new bridge is built of weathering steel and stands a metre higher than the old one. It "
    "cost 2.3 million dollars, of which the state paid two thirds; the rest came from a local bond and from a "
    "fundraising drive led by the high school. While the bridge was closed, children on the east bank had to take a "
    "bus nine kilometres to a school that they could see from their windows, and shops on Mill Street reported that "
    "their sales had fallen by about a fifth. Mayor Ines Okafor said that the delay was caused mainly by a shortage of "
    "steel and by a rule that forbids work in the river while salmon are spawning. Not everyone is pleased. Cyclists "
    "say that the ramps are too steep, and the historical society had wanted the original timber design to be copied. "
    "The council will discuss lighting and a gentler ramp at its meeting in November."
)
_CODE = """\
def load_scores(path):
    scores = {}
    for line in open(path):
        name, value = line.split(",")
        if name not in scores:
            scores[name] = []
        scores[name].append(float(value))
    return {name: sum(values) / len(values) for name, values in scores.items()}"""
_LETTER = (
    "Dear Mr Halloran, I am writting to ask wether the flat on Birch Road is still availible. Me and my partner would "
    "like to veiw it next week, idealy on tuesday or wednesday afternoon. We both works full time and can provides "
    "references from our currant landlord. Could you also tell us if the rent include heating, and weather pets is "
    "allowed? We has one elderly cat. Thank you for you're time."
)
_BUILT_IN = (
    ("question", "Why do some trees lose their leaves in autumn while others stay green all year?"),
    ("code", "Write a Python function that merges overlapping time intervals, and explain how it works."),
    ("summary", f"Summarise this article in one paragraph.\n\n{ARTICLE}"),
    (
        "maths",
        "A bakery sells rolls at 60 cents each or 6 dollars a dozen. Priya needs 40 rolls. What is the least that she "
        "can pay? Work it out step by step.",
    ),
    ("rewrite", f"Correct the spelling and grammar of this letter.\n\n{_LETTER}"),
    (
        "translation",
        "Translate into English: Le musée sera fermé lundi pour travaux. Les visiteurs qui ont déjà acheté un billet "
        "pourront l'utiliser un autre jour de la semaine ou demander un remboursement à l'accueil.",
    ),
    ("question", "I have never run before. How should I prepare for a five-kilometre race in two months?"),
    ("code", f"Add type hints and a docstring to this function, and make it close its file.\n\n{_CODE}"),
)

WARM_UP = "Describe a harbour at dawn."


def built_in_rows() -> list[PromptRow]:
    return [PromptRow(line, None, text, task) for line, (task, text) in enumerate(_BUILT_IN, 1)]


def task_of(row: PromptRow) -> str:
    """The row's category, with MT-Bench's eight as one task, as Spec-Bench reports them."""
    category = row.category or "other"
    return "chat" if category.lower() in _MT_BENCH else category
