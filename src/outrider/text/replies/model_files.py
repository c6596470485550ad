"""Read what a model's folder says about its replies."""

from pathlib import Path
from typing import Any

from outrider.files import read_optional_json


def template_text(folder: Path, config: dict[str, Any]) -> str:
    """The default chat template and the one for tool use, joined. Files take precedence over the configuration."""
    paths = [folder / "chat_template.jinja", folder / "additional_chat_templates" / "tool_use.jinja"]
    if texts := [path.read_text(encoding="utf-8", errors="replace") for path in paths if path.is_file()]:
        return "\n".join(texts)
    templates = config.get("chat_template") or ""
    if isinstance(templates, list):
        templates = {entry["name"]: entry["template"] for entry in templates}
    if isinstance(templates, dict):
        return "\n".join(templates.get(name, "") for name in ("default", "tool_use"))
    return templates


def added_tokens(folder: Path, config: dict[str, Any]) -> list[dict[str, Any]]:
    """Entries with `id`, `content` and `special`. Either file can make a token special."""
    tokens = {int(key): entry | {"id": int(key)} for key, entry in config.get("added_tokens_decoder", {}).items()}
    for entry in read_optional_json(folder / "tokenizer.json").get("added_tokens", []):
        tokens[entry["id"]] = entry | {"special": entry.get("special") or tokens.get(entry["id"], {}).get("special")}
    return list(tokens.values())
