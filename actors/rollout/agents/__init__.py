"""Agents that call the policy themselves, through an endpoint with the APIs of OpenAI and Anthropic."""
