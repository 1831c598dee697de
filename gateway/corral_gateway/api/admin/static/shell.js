// The page's frame: the links to its views, the key form, and the warning when a read fails.
//
// A view is a file in views/. page.py finds it, and runs it after the shared scripts, whose names it can use, in a
// block of its own. A .css file beside it joins the page's style. The script registers itself:
//
//   addView({
//     name: "usage",                // its address is #usage, and its element is #usage-view
//     title: "Usage",               // of its link
//     nodes: [controls, section],   // put into the page once
//     everyMs: 30_000,              // between reads while it is shown
//     async read(signal) {          // reads with api(path, { signal }), and draws with update()
//     },
//   });
//
// `read` lets errors pass: the shell shows the key form or the warning. After a control has changed, call refresh(),
// which abandons the read under way. For a read of another kind, such as a download, use `.catch(showFailure)`.

const views = [];
let reading = new AbortController();
let nextRead;
let keyHasWorked = false;

function addView(view) {
  const link = withAttributes(make("a", view.title), { href: `#${view.name}` });
  const root = make(`div#${view.name}-view`, ...view.nodes);
  views.push({ ...view, link, root, readAt: null });
  document.querySelector("nav").append(link);
  document.querySelector("main").append(root);
}

const currentView = () => views.find((view) => location.hash === `#${view.name}`) ?? views[0];

async function refresh() {
  stopReading();
  const [view, { signal }] = [currentView(), reading];
  try {
    await view.read(signal);
    if (signal.aborted) return;
    view.readAt = Date.now();
    keyHasWorked = true;
    showContent();
    byId("lost").hidden = true;
  } catch (error) {
    if (!signal.aborted) showFailure(error);
  }
  if (!signal.aborted) nextRead = setTimeout(refresh, view.everyMs);
}

function stopReading() {
  clearTimeout(nextRead);
  reading.abort();
  reading = new AbortController();
}

function showContent() {
  byId("sign-in").hidden = true;
  byId("sign-out").hidden = !adminKey.get();
  document.querySelector("main").hidden = false;
}

function showFailure(error) {
  const isAnswer = error instanceof ApiError;
  if (isAnswer && [401, 403].includes(error.status)) return askForKey(keyProblem(error));
  if (!isAnswer) console.error(error);
  const { readAt } = currentView();
  const what = isAnswer ? `answers with status ${error.status}${error.message && `: ${error.message}`}` : "does not answer";
  update(byId("lost"), `The gateway ${what}.${readAt ? ` What follows is from ${clock(readAt)}.` : ""}`);
  byId("lost").hidden = false;
  document.title = "(no answer) Corral";
  showContent();
}

function keyProblem({ status, message }) {
  if (!adminKey.get()) return status === 401 ? "" : `The gateway refuses: ${message}.`;
  if (status === 403) return "This is not an admin key.";
  if (message !== "invalid API key") return `The gateway refuses this key: ${message}.`;
  return keyHasWorked ? "This key has been revoked." : "The gateway does not know this key.";
}

function askForKey(problem) {
  stopReading();
  adminKey.forget();
  keyHasWorked = false;
  for (const node of [byId("lost"), byId("sign-out"), document.querySelector("main")]) node.hidden = true;
  byId("sign-in").hidden = false;
  update(byId("key-problem"), problem);
  byId("admin-key").focus();
  document.title = "(sign in) Corral";
}

function navigate() {
  for (const view of views) {
    view.root.hidden = view !== currentView();
    view.link.setAttribute("aria-current", view.root.hidden ? "false" : "page");
  }
  byId("lost").hidden = true;
  document.title = "Corral";
  refresh();
}

function start() {
  byId("sign-in").addEventListener("submit", (event) => {
    event.preventDefault();
    const key = byId("admin-key").value.trim();
    byId("admin-key").value = "";
    if (/\p{Cc}/u.test(key)) return askForKey("This key has a control character in it.");
    if (key.length > 8000) return askForKey("This is too long for a key.");
    adminKey.set(key);
    update(byId("key-problem"));
    document.title = "Corral";
    refresh();
  });
  byId("sign-out").addEventListener("click", () => {
    adminKey.forget();
    location.reload();
  });
  addEventListener("hashchange", navigate);
  navigate();
}
