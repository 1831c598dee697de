// The Status view: what `/status` returns, section by section.

const MOST_MODELS = 4;
const FEW_SERVERS = 12;
const TYPING_MS = 250;

function problems(found) {
  if (!found.length) return [make("strong.good", "No problems")];
  const list = make("ul", ...found.map((text) => make("li", text)));
  return [make("h2.bad", found.length === 1 ? "1 problem" : `${found.length} problems`), scrolling("Problems", list)];
}

const minutesAgo = (values, stepSeconds) => `${(values.length * stepSeconds) / 60} minutes ago`;

function speed({ tokens_per_second: values, step_seconds: step }) {
  return [heading("Output tokens a second", "of ended requests"), ...plot({ values }, count, minutesAgo(values, step), "now")];
}

function firstToken({ mean_first_token_ms: mean, worst_first_token_ms: worst, step_seconds: step }) {
  const title = heading("Time to first token", legend("output", "mean "), legend("wait", "worst"));
  return [title, ...plot({ worst, mean }, duration, minutesAgo(mean, step), "now")];
}

function callers(all) {
  const rows = all.map(({ name, tokens, requests, waiting }) => [
    name,
    bar([["output", tokens / (all[0].tokens || 1)]]),
    ...[tokens, requests, waiting].map(count),
  ]);
  const columns = ["Caller", minor(""), ...["Tokens", "Requests", "Waiting"].map(numeric)];
  return [heading("Callers", "last 5 minutes"), table("Callers", columns, rows, "No requests")];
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
  const summary = `${states.join(", ") || "none"} · loaded models, with busy and total slots`;
  return [heading("Servers", summary), make(few ? "div.cards.few" : "div.cards", ...cards)];
}

function gaps(all) {
  if (!all.length) return [];
  const rows = all.map((gap) => [gap.model, gap.servers.join(", "), make("code", gap.command)]);
  return [
    heading("Models that some servers lack", "for a model that is in no registry, repeat its ollama create"),
    table("Models that some servers lack", ["Model", "Missing on", "To mend it, as an admin"], rows),
  ];
}

function queues(all) {
  const rows = all.map((q) => [q.name, count(q.waiting), count(q.limit), duration(q.longest_wait_ms)]);
  const columns = ["Queue", ...["Waiting", "Limit", "Longest wait"].map(numeric)];
  return [heading("Queues"), table("Queues", columns, rows, "No request waits")];
}

function routes(all) {
  const rows = all
    .toSorted((a, b) => Boolean(a.servers) - Boolean(b.servers))
    .map((r) => [r.name, r.missing.join(", ") || "–", make(r.servers ? "span" : "span.bad", count(r.servers))]);
  return [heading("Routes"), table("Routes", ["Route", "Missing models", numeric("Servers up")], rows, "No routes")];
}

const PARTS = { wait: "Wait", load: "Load", prompt: "Prompt", output: "Output", unsplit: "On server" };

const spaced = (word) => word.replaceAll("_", " ");
const note = (spec, text) => (text ? make(`small.note${spec}`, text) : "");
const serverOf = (request) => (request.endpoint ? `${request.endpoint}/${request.server}` : "");

// A phone has room for few columns, so this one also takes the model and the server there.
function callerCell({ caller, team, user }, model, server) {
  const name = team ? `${caller} (${team})` : caller || "–";
  return make("div.caller", name, note(".person", user), note(".phone", model), note(".phone", server));
}

function idCell({ id, client_id, replica }) {
  return make("span", titled(`On ${replica}`, make("code.id.unbroken", id)), note(".client-id", client_id));
}

function resumeNote({ outcome, source, target, pause_ms, why_not }) {
  if (!target) return note(".resume.bad", `stopped on ${source}, not resumed: ${why_not || spaced(outcome)}`);
  return note(".resume", `${outcome} from ${source} on ${target} after ${duration(pause_ms)}`);
}

// The time of each of PARTS. The last stands for the three before it where the server does not tell them apart.
function partsOf({ wait_ms, load_ms, prompt_ms, output_ms, server_ms }) {
  return [wait_ms, load_ms, prompt_ms, output_ms, prompt_ms === null && output_ms === null ? server_ms : null];
}

function endedRow(request) {
  const [times, model] = [partsOf(request), request.model || request.unknown_model];
  const longest = Math.max(...times);
  const why = request.attempts > 1 ? `${request.reason}, try ${request.attempts}` : request.reason;
  const status = make(request.status < 400 ? "span.unbroken" : "span.unbroken.bad", request.status);
  const longestPart = longest ? Object.values(PARTS)[times.indexOf(longest)].toLowerCase() : "";
  return [
    clock(1000 * request.time),
    make("span", idCell(request), note(".phone", clock(1000 * request.time))),
    callerCell(request, model, serverOf(request)),
    make("span", model || "–", note("", [serverOf(request), why].filter(Boolean).join(" · ")), ...request.resumes.map(resumeNote)),
    make("span", status, note(".error", spaced(request.refusal || request.error))),
    bar(Object.keys(PARTS).map((part, index) => [part, times[index] / (request.total_ms || 1)])),
    ...times.map((ms) => make(ms && ms === longest ? "strong" : "span.faint", duration(ms))),
    make("span", duration(request.total_ms), note(".phone", longestPart)),
    (request.estimated ? "~" : "") + count(request.prompt_tokens + request.completion_tokens),
  ];
}

function endedTable(label, requests, whenEmpty) {
  const parts = Object.entries(PARTS).map(([kind, name]) => minor(numeric(legend(kind, name))));
  const first = [minor(unbroken("Ended")), "Id", "Caller", minor("Model and server"), "Status", minor("")];
  return table(label, [...first, ...parts, numeric("Total"), minor(numeric("Tokens"))], requests.map(endedRow), whenEmpty);
}

function runningTable(label, requests, whenEmpty) {
  const rows = requests.map((request) => [
    idCell(request),
    callerCell(request, request.model, request.server),
    request.model || "–",
    request.server || "–",
    request.phase,
    duration(request.age_ms),
  ]);
  return table(label, ["Id", "Caller", minor("Model"), minor("Server"), unbroken("Doing"), numeric("Age")], rows, whenEmpty);
}

const filter = withAttributes(make("input#filter"), {
  type: "search",
  maxlength: 300,
  placeholder: "Id, caller, person, model or status",
  autocomplete: "off",
});
let typing;
filter.addEventListener("input", () => {
  clearTimeout(typing);
  typing = setTimeout(refresh, TYPING_MS);
});

function slowest(status) {
  return [heading("Slow requests", "last 5 minutes"), endedTable("Slow requests", status.slowest, "No requests")];
}

function running({ running: listed, running_count: all }, isFiltered) {
  const number = all > listed.length ? `the oldest ${listed.length} of ${count(all)}` : count(all);
  return [heading("Running requests", number), runningTable("Running requests", listed, isFiltered ? "None matches" : "None")];
}

function latest(status, isFiltered) {
  const whenEmpty = isFiltered ? "None matches among the last 10,000" : "No requests";
  return [heading("Latest requests", isFiltered ? "that match" : ""), endedTable("Latest requests", status.latest, whenEmpty)];
}

// Rows of requests move at each reading, which would take away the id that someone is copying.
function updateUnlessSelected(section, nodes) {
  const selection = getSelection();
  const isPaused = !selection.isCollapsed && selection.containsNode(section, true);
  if (!isPaused) update(section, ...nodes);
  else if (!section.querySelector(".paused")) section.querySelector("h2")?.append(make("small.paused", "paused while text is selected"));
}

function show(status, isFiltered) {
  const scope = `asked ${status.replica} · config ${status.revision} · ${clock(Date.now())}`;
  const coverage = titled(status.replicas.join("\n"), make(status.whole_pool ? "span" : "span.partial", status.coverage));
  update(byId("scope"), coverage, ` · ${scope}`);
  update(byId("speed"), ...speed(status.plots));
  update(byId("first-token"), ...firstToken(status.plots));
  for (const [id, draw] of Object.entries({ problems, callers, servers, gaps, queues, routes })) update(byId(id), ...draw(status[id]));
  for (const [id, draw] of Object.entries({ slowest, running, latest })) updateUnlessSelected(byId(id), draw(status, isFiltered));
  document.title = status.problems.length ? `(${status.problems.length}) Corral` : "Corral";
}

const section = (id) => make(`section#${id}`);
const sideBySide = (...ids) => make("div.columns", ...ids.map(section));

addView({
  name: "status",
  title: "Status",
  nodes: [
    make("p#scope.faint"),
    section("problems"),
    sideBySide("speed", "first-token", "callers"),
    ...["slowest", "servers", "gaps"].map(section),
    sideBySide("queues", "routes"),
    make("label#find", "Find a request", filter),
    ...["running", "latest"].map(section),
  ],
  everyMs: 2000,
  async read(signal) {
    const find = filter.value.trim();
    const reply = await api("status", { params: find ? { find } : {}, signal });
    show(await reply.json(), Boolean(find));
  },
});
