// Tables. A column is its heading, or what one of these three makes of a heading or a column.
// Text wraps, so no cell is ever cut.

const marked = (mark) => (column) => ({ name: column.name ?? column, marks: `${column.marks ?? ""}.${mark}` });
const numeric = marked("number"); // set to the right, on one line
const unbroken = marked("unbroken"); // on one line
const minor = marked("minor"); // left out on a phone

// `label` names the table for a screen reader. A row has a string or a node for each column.
function table(label, columns, rows, whenEmpty) {
  if (!rows.length) return make("p.faint", whenEmpty);
  const row = (tag, values) => make("tr", ...values.map((value, index) => make(tag + (columns[index].marks ?? ""), value)));
  const names = columns.map((column) => column.name ?? column);
  return scrolling(label, make("table", row("th", names), ...rows.map((values) => row("td", values))));
}

const scrolling = (label, content) =>
  withAttributes(make("div.scroll", content), { tabindex: 0, role: "region", "aria-label": label });
