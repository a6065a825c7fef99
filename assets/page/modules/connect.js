// Settings' Connect: the API's address, and a snippet to copy for each kind of client.

import { copy } from "./taking.js";

const ROOT = new URL(".", location.href).href.replace(/\/$/, "");
const KEY = "If Mull has --api-key, put that key in place of none.";
const AGENT = `${KEY} Copy this again when you switch models, since the agent compacts by the context's length.`;

const LENDING = "mull mcp --media-folder FOLDER";
const FOLDERS = "The agent can then look at, read and transcribe the files under that folder, and no others.";

/** @param {number} context */
const snippets = (context) => ({
  curl: [
    `curl ${ROOT}/v1/chat/completions \\
  -H 'Authorization: Bearer none' \\
  -H 'Content-Type: application/json' \\
  -d '{"messages": [{"role": "user", "content": "Hello"}]}'`,
    KEY,
  ],
  "OpenAI's SDK": [
    `from openai import OpenAI

client = OpenAI(base_url="${ROOT}/v1", api_key="none")
print(client.responses.create(model="mull", input="Hello").output_text)`,
    KEY,
  ],
  "Anthropic's SDK": [
    `from anthropic import Anthropic

client = Anthropic(base_url="${ROOT}", api_key="none")
hello = [{"role": "user", "content": "Hello"}]
reply = client.messages.create(model="mull", max_tokens=1024, messages=hello)
print(reply.content[0].text)`,
    KEY,
  ],
  "Claude Code": [
    `ANTHROPIC_BASE_URL=${ROOT} \\
ANTHROPIC_API_KEY=none \\
CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1 \\
CLAUDE_CODE_MAX_CONTEXT_TOKENS=${context} \\
claude --model mull`,
    AGENT,
  ],
  Codex: [
    `MULL_KEY=none codex --model mull \\
  -c model_context_window=${context} \\
  -c model_provider=mull \\
  -c model_providers.mull.name=Mull \\
  -c model_providers.mull.env_key=MULL_KEY \\
  -c model_providers.mull.base_url=${ROOT}/v1`,
    AGENT,
  ],
  "Ollama's clients": [
    `OLLAMA_HOST=${ROOT}

# Or quit Ollama, and take its port:
mull --port 11434`,
    "Mull lists the models that Ollama has downloaded. A name that it does not know means the default model.",
  ],
  "Claude Code, for eyes and ears": [`claude mcp add mull -- ${LENDING}`, FOLDERS],
  "Codex, for eyes and ears": [`codex mcp add mull -- ${LENDING}`, FOLDERS],
  "Any MCP client": [
    `{"mcpServers": {"mull": {
  "command": "mull",
  "args": ["mcp", "--media-folder", "FOLDER"]
}}}`,
    FOLDERS,
  ],
});
let context = 32768; // until a model has loaded
mull.follow("context", (/** @type {number} */ tokens) => {
  context = tokens;
});

/** @param {Element} panel */
function fill(panel) {
  const part = (/** @type {string} */ selector) => /** @type {HTMLElement} */ (panel.querySelector(selector));
  const clients = /** @type {HTMLSelectElement} */ (part("select"));
  const show = () => {
    [part("pre").textContent, part(".hint").textContent] = Object.values(snippets(context))[clients.selectedIndex];
  };
  part(".address").textContent = `${ROOT}/v1`;
  clients.append(...Object.keys(snippets(context)).map((textContent) => mull.make("option", { textContent })));
  clients.onchange = show;
  mull.hear("context", show);
  part("button").onclick = () => copy(part("button"), part("pre").textContent ?? "");
  show();
}

mull.listen("toggle", ({ target }) => {
  if (target instanceof Element && target.id === "connect-panel" && !target.querySelector("option")) fill(target);
});
