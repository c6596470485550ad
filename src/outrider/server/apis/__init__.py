"""OpenAI's Responses API and Anthropic's Messages API, each translated to a chat request and back."""
