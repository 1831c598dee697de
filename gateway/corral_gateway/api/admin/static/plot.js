// Bars and line plots.

// `shares` lists each part's class and its share of the width.
function bar(shares) {
  const parts = shares.map(([kind, share]) => {
    const part = make(`span.${kind}`);
    part.style.width = `${100 * share}%`;
    return part;
  });
  return make("div.bar", ...parts);
}

const svg = (tag, attributes) => withAttributes(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes);

// `lines` maps a class to its values. `format` writes the highest value, and `first` and `last` label the ends.
function plot(lines, format, first, last) {
  const all = Object.values(lines);
  const top = Math.max(0, ...all.flat());
  const chart = svg("svg", { viewBox: `0 0 ${Math.max(1, all[0].length - 1)} 100`, preserveAspectRatio: "none" });
  for (const [name, values] of Object.entries(lines)) {
    // A step with no value leaves a gap. `h0` draws a lone value as a dot.
    const points = values.map((value, x) =>
      value === null ? "" : `${(values[x - 1] ?? null) === null ? "M" : "L"}${x} ${100 - (100 * value) / (top || 1)}h0`,
    );
    chart.append(svg("path", { class: name, d: points.join("") }));
  }
  return [make("small", format(top)), chart, pair(make("small", first), make("small", last))];
}
