// Making and updating nodes. Names come from servers and users, so they enter only as text nodes and attributes.

const byId = (id) => document.getElementById(id);
const count = (number) => Math.round(number).toLocaleString("en");
const clock = (ms) => new Date(ms).toLocaleTimeString("en-GB");
const duration = (ms) => (ms === null ? "–" : ms < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(1)} s`);

// `spec` is a tag, then an id and classes if any, as in "div#name.one.two".
function make(spec, ...children) {
  const [head, ...classes] = spec.split(".");
  const [tag, id] = head.split("#");
  const node = document.createElement(tag);
  if (id) node.id = id;
  node.classList.add(...classes);
  node.append(...children);
  return node;
}

function withAttributes(node, attributes) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return node;
}

const titled = (title, node) => withAttributes(node, { title });
const heading = (text, ...note) => make("h2", text, make("small", ...note));
const pair = (left, right) => make("div.pair", left, right);
const legend = (kind, text) => make("span", make(`span.key.${kind}`), text);

// Gives `parent` these children by changing the nodes that it has, so scroll position, focus and selection stay.
// A node that stays keeps its old listeners: put controls outside `parent`, or listen on `parent` itself.
function update(parent, ...children) {
  const old = [...parent.childNodes];
  children.forEach((child, index) => {
    const [kept, wanted] = [old[index], child instanceof Node ? child : new Text(child)];
    if (!kept) parent.append(wanted);
    else if (kept.nodeName !== wanted.nodeName) kept.replaceWith(wanted);
    else if (kept.isEqualNode(wanted)) return;
    else if (kept instanceof Text) kept.data = wanted.data;
    else {
      copyAttributes(wanted, kept);
      update(kept, ...wanted.childNodes);
    }
  });
  for (const extra of old.slice(children.length)) extra.remove();
}

function copyAttributes(source, target) {
  for (const name of target.getAttributeNames()) if (!source.hasAttribute(name)) target.removeAttribute(name);
  for (const { name, value } of source.attributes) {
    if (name === "style") target.style.cssText = value; // the page's policy forbids the attribute
    else if (target.getAttribute(name) !== value) target.setAttribute(name, value);
  }
}
