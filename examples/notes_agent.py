from openai import OpenAI


class Notes:
    def run(self, row, endpoint):
        client = OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key)
        reply = client.responses.create(model=endpoint.model, input=row["prompt"]).output_text
        words = reply.lower().strip(" .").split()
        return (row["answer"] in words) / max(len(words), 1)
