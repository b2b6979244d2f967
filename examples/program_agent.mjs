// Prints the policy's answer to its argument. program_agent.py starts it once for each episode.
const { OPENAI_BASE_URL, OPENAI_API_KEY, MODEL } = process.env;

const response = await fetch(`${OPENAI_BASE_URL}/chat/completions`, {
  method: "POST",
  headers: { Authorization: `Bearer ${OPENAI_API_KEY}`, "Content-Type": "application/json" },
  body: JSON.stringify({ model: MODEL, messages: [{ role: "user", content: process.argv[2] }] }),
});
console.log((await response.json()).choices[0].message.content);
