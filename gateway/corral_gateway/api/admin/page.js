// Names come from servers and users. They enter the page only as text nodes and title properties.

const EVERY_MS = 2000;
const PATIENCE_MS = 5000;
const PARTS = ["wait", "load", "prompt", "output"];
const MOST_MODELS = 4;
const FEW_SERVERS = 12;

const byId = (id) => document.getElementById(id);
const count = (number) => Math.round(number).toLocaleString("en");
const clock = (ms) => new Date(ms).toLocaleTimeString("en-GB");
const duration = (ms) => (ms === null ? "–" : ms < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(1)} s`);

function make(spec, ...children) {
  const [tag, ...classes] = spec.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  node.append(...children);
  return node;
}

const titled = (title, node) => Object.assign(node, { title });
const heading = (text, ...note) => make("h2", text, make("small", ...note));
const pair = (left, right) => make("div.pair", left, right);

// The columns from `firstNumber` on are set to the right.
function table(names, firstNumber, rows, whenEmpty) {
  if (!rows.length) return make("p.faint", whenEmpty);
  const cell = (tag, value, index) =>
    titled(value.textContent ?? value, make(index < firstNumber ? tag : `${tag}.number`, value));
  const row = (tag, values) => make("tr", ...values.map((value, index) => cell(tag, value, index)));
  return make("div.scroll", make("table", row("th", names), ...rows.map((values) => row("td", values))));
}

function bar(shares) {
  const parts = shares.map(([kind, share]) => {
    const part = make(`span.${kind}`);
    part.style.width = `${100 * share}%`;
    return part;
  });
  return make("div.bar", ...parts);
}

function plot(lines, stepSeconds, format) {
  const svg = (tag, attributes) => {
    const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
    return node;
  };
  const all = Object.values(lines);
  const top = Math.max(...all.flat());
  const chart = svg("svg", { viewBox: `0 0 ${all[0].length - 1} 100`, preserveAspectRatio: "none" });
  for (const [name, values] of Object.entries(lines)) {
    // A step with no value leaves a gap. `h0` draws a lone value as a dot.
    const points = values.map((value, x) =>
      value === null ? "" : `${(values[x - 1] ?? null) === null ? "M" : "L"}${x} ${100 - (100 * value) / (top || 1)}h0`,
    );
    chart.append(svg("path", { class: name, d: points.join("") }));
  }
  const minutes = (all[0].length * stepSeconds) / 60;
  return [make("small", format(top)), chart, pair(make("small", `${minutes} minutes ago`), make("small", "now"))];
}

const key = (kind, text) => make("span", make(`span.key.${kind}`), text);

function problems(found) {
  if (!found.length) return [make("strong.good", "No problems")];
  const list = make("ul", ...found.map((text) => make("li", text)));
  return [make("h2.bad", found.length === 1 ? "1 problem" : `${found.length} problems`), make("div.scroll", list)];
}

function speed({ tokens_per_second: values, step_seconds: step }) {
  return [heading("Output tokens a second", "of ended requests"), ...plot({ values }, step, count)];
}

function firstToken({ mean_first_token_ms: mean, worst_first_token_ms: worst, step_seconds: step }) {
  const title = heading("Time to first token", key("output", "mean "), key("wait", "worst"));
  return [title, ...plot({ worst, mean }, step, duration)];
}

function callers(all) {
  const rows = all.map(({ name, tokens, requests, waiting }) => [
    name,
    bar([["output", tokens / (all[0].tokens || 1)]]),
    ...[tokens, requests, waiting].map(count),
  ]);
  const names = ["Caller", "", "Tokens", "Requests", "Waiting"];
  return [heading("Callers", "last 5 minutes"), table(names, 2, rows, "No requests")];
}

function loadedModel({ model, busy, total, loading, total_source, slowdown, prompts_kept }) {
  const slots = make(busy >= total ? "span.full" : busy ? "strong" : "span.faint", `${loading ? "loading, " : ""}${busy}/${total}`);
  const learned = prompts_kept === null ? "" : `learned: slowdown ${count(100 * slowdown)}%, prompts kept ${prompts_kept}`;
  const line = pair(make("span.model", model), make("span", slots, make("small.source", ` ${total_source}`)));
  return make("div", line, make("small.learned", learned));
}

function serverCard(server, isNamed) {
  const name = make("strong", server.endpoint, isNamed ? make("small", ` ${server.name}`) : "");
  const cause = server.problem || server.degraded || (server.same_as && `the same server as ${server.same_as}`);
  const models = server.slots.slice(0, MOST_MODELS).map(loadedModel);
  const rest = server.slots.slice(MOST_MODELS).map((slots) => slots.model);
  const card = make(
    `div.server.${server.state}`,
    pair(name, make("span.state", server.state)),
    cause ? make("div", cause) : models.length ? "" : make("div.faint", "nothing loaded"),
    ...models,
    rest.length ? titled(rest.join("\n"), make("div.faint", `and ${rest.length} more`)) : "",
    server.models_fit ? make("div.faint.fit", `models that fit: ${server.models_fit} ${server.models_fit_source}`) : "",
  );
  return titled(`${server.name} ${server.version}`, card);
}

function servers(all) {
  const few = all.length <= FEW_SERVERS;
  const byEndpoint = Map.groupBy(all, (server) => server.endpoint);
  const states = [...Map.groupBy(all, (server) => server.state)].map(([state, some]) => `${some.length} ${state}`);
  const cards = all.map((server) => serverCard(server, few || byEndpoint.get(server.endpoint).length > 1));
  const note = `${states.join(", ") || "none"} · loaded models, with busy and total slots`;
  return [heading("Servers", note), make(few ? "div.cards.few" : "div.cards", ...cards)];
}

function gaps(all) {
  if (!all.length) return [];
  const rows = all.map((gap) => [gap.model, gap.servers.join(", "), make("code", gap.command)]);
  return [
    heading("Models that some servers lack", "for a model that is in no registry, repeat its ollama create"),
    table(["Model", "Missing on", "To mend it, as an admin"], 3, rows),
  ];
}

function queues(all) {
  const rows = all.map((q) => [q.name, count(q.waiting), count(q.limit), duration(q.longest_wait_ms)]);
  return [heading("Queues"), table(["Queue", "Waiting", "Limit", "Longest wait"], 1, rows, "No request waits")];
}

function routes(all) {
  const rows = all
    .toSorted((a, b) => Boolean(a.servers) - Boolean(b.servers))
    .map((r) => [r.name, r.missing.join(", ") || "–", make(r.servers ? "span" : "span.bad", count(r.servers))]);
  return [heading("Routes"), table(["Route", "Missing models", "Servers up"], 2, rows, "No routes")];
}

function resumeNote({ outcome, source, target, pause_ms, why_not }) {
  if (!target) return make("small.resume.bad", `stopped on ${source}, not resumed: ${why_not || outcome.replaceAll("_", " ")}`);
  return make("small.resume", `${outcome} from ${source} on ${target} after ${duration(pause_ms)}`);
}

function requestRow(request) {
  const times = PARTS.map((part) => request[`${part}_ms`]);
  const longest = Math.max(...times);
  const server = request.endpoint ? `${request.endpoint}/${request.server}` : "–";
  const why = request.refusal.replaceAll("_", " ") || request.reason;
  return [
    titled(request.id, make("span", clock(1000 * request.time))),
    request.caller,
    request.model || request.unknown_model || "–",
    make("span", server, ...request.resumes.flatMap((resume) => ["\n", resumeNote(resume)])),
    request.attempts > 1 ? `${why}, try ${request.attempts}` : why,
    make(request.status < 400 ? "span" : "span.bad", request.status),
    bar(PARTS.map((part, index) => [part, times[index] / (request.total_ms || 1)])),
    ...times.map((ms) => make(ms && ms === longest ? "strong" : "span.faint", duration(ms))),
    duration(request.total_ms),
    (request.estimated ? "~" : "") + count(request.prompt_tokens + request.completion_tokens),
  ];
}

const requests = (title, note) => (all) => {
  const parts = PARTS.map((part) => key(part, part[0].toUpperCase() + part.slice(1)));
  const names = ["Ended", "Caller", "Model", "Server", "Reason", "Status", "", ...parts, "Total", "Tokens"];
  return [heading(title, note), table(names, 7, all.map(requestRow), "No requests")];
};

// By the id of its section: the field that it shows, and how.
const SECTIONS = {
  problems: ["problems", problems],
  speed: ["plots", speed],
  "first-token": ["plots", firstToken],
  callers: ["callers", callers],
  slowest: ["slowest", requests("Slow requests", "last 5 minutes")],
  servers: ["servers", servers],
  gaps: ["gaps", gaps],
  queues: ["queues", queues],
  routes: ["routes", routes],
  latest: ["latest", requests("Latest requests", "")],
};
const shown = {};
let answeredAt = null;

function show(status) {
  for (const [id, [field, draw]] of Object.entries(SECTIONS)) {
    const section = byId(id);
    const data = JSON.stringify(status[field]);
    // Drawing again would take away the text that someone is copying.
    const isSelected = !getSelection().isCollapsed && section.contains(getSelection().anchorNode);
    if (data === shown[id] || (isSelected && id !== "problems")) continue;
    const scrolled = section.querySelector(".scroll")?.scrollTop;
    section.replaceChildren(...draw(status[field]));
    section.querySelector(".scroll")?.scrollTo(0, scrolled ?? 0);
    shown[id] = data;
  }
  answeredAt = Date.now();
  byId("replica").textContent =
    `One replica, ${status.replica}: requests through other gateways are not shown · ` +
    `config ${status.revision} · ${clock(answeredAt)}`;
  document.title = status.problems.length ? `(${status.problems.length}) Corral` : "Corral";
  document.querySelector("main").hidden = false;
  byId("lost").hidden = true;
}

function showLost(what) {
  byId("lost").textContent = what + (answeredAt ? ` What follows is from ${clock(answeredAt)}.` : "");
  byId("lost").hidden = false;
  document.title = "(no answer) Corral";
}

async function refresh() {
  try {
    const address = new URL("status", location.origin + location.pathname);
    const reply = await fetch(address, { signal: AbortSignal.timeout(PATIENCE_MS) });
    if (reply.ok) show(await reply.json());
    else if ([401, 403].includes(reply.status)) showLost("The gateway wants an admin key. Reload the page.");
    else showLost(`The gateway answers with status ${reply.status}.`);
  } catch (error) {
    console.error(error);
    showLost("The gateway does not answer.");
  }
  setTimeout(refresh, EVERY_MS);
}

refresh();
