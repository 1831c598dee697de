// The Usage view: who used what in a range of days. Days are the gateway's, written as 2027-01-31.

const MOST_ROWS = 50;
const MOST_PLOTTED_DAYS = 366;
const PATIENCE_MS = 60_000;
const DAY_MS = 86_400_000;

const addDays = (day, days) => new Date(Date.parse(day) + days * DAY_MS).toISOString().slice(0, 10);
const firstOfMonth = (day) => `${day.slice(0, 8)}01`;
const endOfLastMonth = (day) => addDays(firstOfMonth(day), -1);

// Each gives its first and last day.
const RANGES = {
  Today: (today) => [today, today],
  "Last 7 days": (today) => [addDays(today, -6), today],
  "Last 30 days": (today) => [addDays(today, -29), today],
  "This month": (today) => [firstOfMonth(today), today],
  "Last month": (today) => [firstOfMonth(endOfLastMonth(today)), endOfLastMonth(today)],
};
const CUSTOM = "Custom";

// By field: its table's title and first column, and what it sums by. Two keys may each have a person of one name.
const TABLES = {
  user: ["People", "Person", "user,key"],
  day: ["Days", unbroken("Day"), "day"],
  key: ["Keys", "Key", "key"],
  team: ["Teams", "Team", "team"],
  model: ["Models", "Model", "model"],
  endpoint: ["Endpoints", "Endpoint", "endpoint"],
};
const NOTHING = { requests: 0, prompt_tokens: 0, completion_tokens: 0 };

const tokensOf = (row) => row.prompt_tokens + row.completion_tokens;
const sumOf = (rows) =>
  Object.fromEntries(Object.keys(NOTHING).map((name) => [name, rows.reduce((sum, row) => sum + row[name], 0)]));

function exportButton(by, text, label) {
  return withAttributes(make("button", text), { type: "button", "data-by": by, "aria-label": label });
}

const dateInput = (id) => withAttributes(make(`input#${id}`), { type: "date", min: "1970-01-01", max: "2100-12-31" });
const preset = make("select#usage-range", ...[...Object.keys(RANGES), CUSTOM].map((name) => make("option", name)));
const [firstDay, lastDay] = [dateInput("usage-from"), dateInput("usage-to")];
const controls = make(
  "section#usage-controls",
  make("label", make("small", "Range"), preset),
  make("label", make("small", "From"), firstDay),
  make("label", make("small", "To"), lastDay),
  exportButton("day,team,key,user,model,endpoint", "Export CSV", "Export CSV, by every field"),
);
const notice = withAttributes(make("section#usage-notice.bad"), { role: "alert" });
const results = make("div#usage-results");
preset.value = "Last 30 days";

const chosenRange = () => ({ from: firstDay.value, to: lastDay.value });

function totals({ rows, from, to, timezone }) {
  const sum = sumOf(rows);
  const figure = (number, name) => make("div", make("strong", count(number)), make("small", name));
  return make(
    "section#usage-totals",
    heading("Whole pool", `${from.slice(0, 10)} to ${addDays(to.slice(0, 10), -1)}, ${timezone}`),
    make(
      "div.figures",
      figure(sum.requests, "requests"),
      figure(tokensOf(sum), "tokens"),
      figure(sum.prompt_tokens, "prompt tokens"),
      figure(sum.completion_tokens, "completion tokens"),
    ),
  );
}

// A row for each day of the range up to today, with or without usage.
function everyDay({ rows, from, to }, today) {
  const byDay = new Map(rows.map((row) => [row.day, row]));
  const days = [];
  let day = addDays(to.slice(0, 10), -1);
  if (day > today) day = today;
  for (; day >= from.slice(0, 10) && days.length < MOST_PLOTTED_DAYS; day = addDays(day, -1)) {
    days.unshift(byDay.get(day) ?? { day, ...NOTHING });
  }
  return days;
}

// `parts` maps a class to the count that it draws, from the bottom up.
function dailyPlot(unit, days, parts, ...note) {
  const totalOf = (row) => Object.values(parts).reduce((sum, name) => sum + row[name], 0);
  const top = Math.max(0, ...days.map(totalOf));
  const columns = days.map((row) => {
    const pieces = Object.entries(parts).map(([kind, name]) => {
      const piece = make(`span.${kind}`);
      piece.style.height = `${(100 * row[name]) / (top || 1)}%`;
      return piece;
    });
    return titled(`${row.day}: ${count(totalOf(row))} ${unit.toLowerCase()}`, make("div", ...pieces));
  });
  const label = `${unit} by day. The table of days has the numbers.`;
  return make(
    `section#usage-${unit.toLowerCase()}`,
    heading(`${unit} by day`, ...note),
    make("small", count(top)),
    withAttributes(make("div.days", ...columns), { role: "img", "aria-label": label }),
    pair(make("small", days[0]?.day ?? ""), make("small", days.at(-1)?.day ?? "")),
  );
}

function ranking(title, firstColumn, { by, rows }) {
  const [field, within] = by;
  const sorted = field === "day" ? rows.toReversed() : rows.toSorted((a, b) => tokensOf(b) - tokensOf(a));
  const [shown, rest] = [sorted.slice(0, MOST_ROWS), sorted.slice(MOST_ROWS)];
  const top = Math.max(1, ...shown.map(tokensOf));
  const numbers = (row) => [row.requests, row.prompt_tokens, row.completion_tokens, tokensOf(row)].map(count);
  const summary = (name, some) => [make("span.faint", name), "", ...numbers(sumOf(some))];
  const lines = shown.map((row) => [
    make("span", row[field] ? make("bdi", row[field]) : make("span.faint", "none"), within ? make("small", ` ${row[within]}`) : ""),
    bar([["prompt", row.prompt_tokens / top], ["output", row.completion_tokens / top]]),
    ...numbers(row),
  ]);
  if (rest.length) lines.push(summary(`${count(rest.length)} more`, rest));
  lines.push(summary("Total", rows));
  const parts = ["Prompt", "Completion"].map((name) => minor(numeric(name)));
  const columns = [firstColumn, minor(""), numeric("Requests"), ...parts, numeric("Tokens")];
  return make(
    `section#usage-by-${field}.ranking`,
    pair(heading(title), exportButton(by.join(), "CSV", `CSV of ${title.toLowerCase()}`)),
    table(title, columns, lines),
  );
}

function unusedModels(models) {
  const list = scrolling("Unused models", make("ul", ...models.map((model) => make("li", model))));
  const content = models.length ? list : make("p.faint", "None");
  return make("section#usage-unused", heading("Unused models", "that the pool has, and nobody used in this range"), content);
}

function drawing(found, today) {
  const unused = unusedModels(found.model.unused_models);
  if (!found.day.rows.length) return [totals(found.day), unused];
  const days = everyDay(found.day, today);
  const tokenParts = { prompt: "prompt_tokens", output: "completion_tokens" };
  return [
    totals(found.day),
    make(
      "div.columns",
      dailyPlot("Tokens", days, tokenParts, legend("prompt", "prompt "), legend("output", "completion")),
      dailyPlot("Requests", days, { wait: "requests" }),
      ...Object.entries(TABLES).map(([field, [title, firstColumn]]) => ranking(title, firstColumn, found[field])),
    ),
    unused,
  ];
}

// The gateway is well, but has no answer to this question: the range is wrong or too large, or it has no ledger.
function explainRefusal(error) {
  if (!(error instanceof ApiError && [400, 404].includes(error.status))) throw error;
  update(notice, `The gateway refuses: ${error.message}.`);
}

async function readUsage(signal) {
  const ask = async (params) => (await api("usage", { params, signal, patienceMs: PATIENCE_MS })).json();
  const today = (await ask({ from: "0s" })).from.slice(0, 10); // the browser may be in another time zone
  if (preset.value !== CUSTOM) [firstDay.value, lastDay.value] = RANGES[preset.value](today);
  // With no last day, the reply would end at this hour, and the drawing needs whole days.
  const range = { ...chosenRange(), to: lastDay.value || today };
  const found = {};
  // One query at a time leaves the ledger room for its writes.
  for (const [field, [, , by]] of Object.entries(TABLES)) found[field] = await ask({ ...range, by });
  update(notice);
  update(results, ...drawing(found, today));
}

async function download(by) {
  const range = chosenRange();
  const reply = await api("usage", { params: { ...range, by, format: "csv" }, patienceMs: PATIENCE_MS });
  const href = URL.createObjectURL(await reply.blob());
  const name = ["usage", by.replaceAll(",", "-"), range.from, range.to].filter(Boolean).join("_");
  withAttributes(make("a"), { href, download: `${name}.csv` }).click();
  setTimeout(() => URL.revokeObjectURL(href), PATIENCE_MS);
}

controls.addEventListener("change", ({ target }) => {
  if (target !== preset) preset.value = CUSTOM;
  if (!target.validity.valid) return; // a year that is half typed
  results.ariaBusy = "true";
  refresh();
});
for (const part of [controls, results]) {
  part.addEventListener("click", ({ target }) => {
    if (target.dataset.by) download(target.dataset.by).catch(explainRefusal).catch(showFailure);
  });
}

addView({
  name: "usage",
  title: "Usage",
  nodes: [controls, notice, results],
  everyMs: 60_000,
  async read(signal) {
    try {
      await readUsage(signal);
    } catch (error) {
      explainRefusal(error);
      update(results);
    }
    results.ariaBusy = "false";
    document.title = "Usage · Corral";
  },
});
