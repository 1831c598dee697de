// The page reads well without this script, which mends the examples' address and adds the controls.
"use strict";

// Behind a proxy, only the browser knows the address. A key in the path stays out of the examples.
const prefix = location.pathname.match(/^(.*?)(\/k\/[^/]+)?\/+api\/*$/)?.[1] ?? "";
const address = location.origin + prefix;
const shellWord = /^[\w@%+=:,./-]+$/.test(address) ? address : `'${address.replaceAll("'", `'"'"'`)}'`;
const examples = document.querySelectorAll("pre");

function showExamplesOf(page) {
  const guessed = page.querySelector("main").dataset.address;
  page.querySelectorAll("pre").forEach((example, index) => {
    examples[index].textContent = example.textContent.replaceAll(` ${guessed}/`, () => ` ${shellWord}/`);
  });
}

showExamplesOf(document);
document.querySelector("#specification").href = `${address}/api/openapi.yaml`;

for (const example of examples) {
  const button = document.createElement("button");
  button.textContent = "Copy";
  button.ariaLive = "polite";
  button.onblur = () => (button.textContent = "Copy");
  button.onclick = () => {
    getSelection().selectAllChildren(example);
    // navigator.clipboard is missing on plain HTTP.
    button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
  };
  example.before(button);
}

const form = document.querySelector("form");
if (form) {
  form.hidden = false;
  form.onsubmit = async (event) => {
    event.preventDefault();
    const { key, result } = form.elements;
    try {
      const reply = await fetch(`${address}/api/`, { headers: { "X-Api-Key": key.value.trim() } });
      if (!reply.ok) throw new Error((await reply.json()).error);
      showExamplesOf(new DOMParser().parseFromString(await reply.text(), "text/html"));
      result.value = "The examples now use this key's models.";
    } catch (error) {
      result.value = `That did not work: ${error.message}`;
    }
  };
}
