// The Status view: what `/status` returns, section by section.

const PARTS = ["wait", "load", "prompt", "output"];
const MOST_MODELS = 4;
const FEW_SERVERS = 12;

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
  const note = `${states.join(", ") || "none"} · loaded models, with busy and total slots`;
  return [heading("Servers", note), make(few ? "div.cards.few" : "div.cards", ...cards)];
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
  const parts = PARTS.map((part) => legend(part, part[0].toUpperCase() + part.slice(1)));
  const columns = ["Ended", "Caller", "Model", "Server", "Reason", "Status", "", ...[...parts, "Total", "Tokens"].map(numeric)];
  return [heading(title, note), table(title, columns, all.map(requestRow), "No requests")];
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
const section = (id) => make(`section#${id}`);
const columns = (...ids) => make("div.columns", ...ids.map(section));

addView({
  name: "status",
  title: "Status",
  nodes: [
    make("p#scope.faint"),
    section("problems"),
    columns("speed", "first-token", "callers"),
    ...["slowest", "servers", "gaps"].map(section),
    columns("queues", "routes"),
    section("latest"),
  ],
  everyMs: 2000,
  async read(signal) {
    const status = await (await api("status", { signal })).json();
    for (const [id, [field, draw]] of Object.entries(SECTIONS)) update(byId(id), ...draw(status[field]));
    update(byId("scope"), `One replica, ${status.replica} · config ${status.revision} · ${clock(Date.now())}`);
    document.title = status.problems.length ? `(${status.problems.length}) Corral` : "Corral";
  },
});
