"""Agents that call the policy themselves, through an endpoint with OpenAI's chat API."""
