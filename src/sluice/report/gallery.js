// The quarantine gallery. Text from the batch enters the page only as text nodes.
"use strict";

const PAGE = 48;
const ORDERS = {
  most: (a, b) => b.suspicion - a.suspicion,
  least: (a, b) => a.suspicion - b.suspicion,
  row: (a, b) => a.row - b.row,
};

const byId = (id) => document.getElementById(id);
// `classes` holds [name, text to show]; an image's `suggested` is an index into it.
const { run, images, classes, findings } = JSON.parse(byId("data").textContent);
const ticked = new Map(); // image -> the index of the class to relabel it to, or null to keep its label
let matching = [];
let shown = PAGE;

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

const needsLabel = (image) => image.findings.includes("unknown-label");
// Nothing trains on the holdout, so `release` would refuse the whole selection.
const barred = (image) => image.findings.includes("holdout-copy");

function tick(image) {
  if (!ticked.has(image) && !barred(image)) ticked.set(image, needsLabel(image) ? image.suggested : null);
}

function labelChooser(image) {
  const chooser = element("select", { ariaLabel: `Label of row ${image.row}` });
  chooser.add(new Option(needsLabel(image) ? "Choose a class" : `Keep ${image.label}`, ""));
  classes.forEach(([, text], index) => {
    const option = new Option(`Relabel to ${text}`, index);
    chooser.add(option, index === image.suggested ? 1 : null);
  });
  chooser.value = ticked.get(image) ?? "";
  chooser.onchange = () => ticked.set(image, chooser.value === "" ? null : Number(chooser.value));
  return chooser;
}

function card(image) {
  const box = element("input", { type: "checkbox", checked: ticked.has(image), ariaLabel: `Row ${image.row}` });
  box.disabled = barred(image);
  const picture = image.picture
    ? element("img", { src: image.picture, alt: "" })
    : element("div", { className: "blank" }, "no picture");
  const labels = element("p", {}, element("b", {}, image.label));
  const suggested = classes[image.suggested]?.[1];
  if (suggested !== undefined && suggested !== image.label) {
    labels.append(" → ", element("b", { className: "suggested", title: "Suggested label" }, suggested));
  }
  const article = element(
    "article",
    {},
    element("label", {}, box, picture, labels),
    element("p", {}, image.reason),
    element("p", { className: "muted" }, `row ${image.row} · ${image.source}`),
  );
  if (box.checked) article.append(labelChooser(image));
  box.onchange = () => {
    if (box.checked) {
      tick(image);
      article.append(labelChooser(image));
    } else {
      ticked.delete(image);
      article.querySelector("select").remove();
    }
    showStatus();
  };
  return article;
}

function showStatus() {
  const count = (number) => number.toLocaleString("en");
  byId("status").textContent = `${count(matching.length)} matching, ${count(ticked.size)} ticked`;
  byId("save").disabled = byId("clear").disabled = ticked.size === 0;
}

function draw() {
  byId("gallery").replaceChildren(...matching.slice(0, shown).map(card));
  byId("more").hidden = shown >= matching.length;
  showStatus();
}

function filter() {
  const [finding, label, order] = ["finding", "label", "sort"].map((id) => byId(id).value);
  const search = byId("search").value.trim().toLowerCase();
  matching = images.filter(
    (image) =>
      (!finding || image.findings.includes(finding)) &&
      (!label || image.label === label) &&
      (image.source.toLowerCase().includes(search) || String(image.row) === search),
  );
  // Among equally suspicious images, those with a picture come first.
  matching.sort((a, b) => ORDERS[order](a, b) || !a.picture - !b.picture);
  shown = PAGE;
  draw();
}

function offer(id, values, describe) {
  const counts = new Map();
  for (const value of values) counts.set(value, (counts.get(value) ?? 0) + 1);
  for (const [value, count] of [...counts].sort((a, b) => b[1] - a[1])) {
    byId(id).add(new Option(`${describe(value)} (${count})`, value));
  }
}

function save() {
  const chosen = [...ticked].map(([{ row, sha256 }, index]) => ({ row, sha256, label: classes[index]?.[0] ?? null }));
  const text = JSON.stringify({ run, images: chosen.sort(ORDERS.row) }, null, 1);
  const href = URL.createObjectURL(new Blob([text], { type: "application/json" }));
  element("a", { href, download: `selection-${run}.json` }).click();
}

offer("finding", images.flatMap((image) => image.findings), (finding) => findings[finding]);
offer("label", images.map((image) => image.label), (label) => label);
for (const id of ["finding", "label", "search", "sort"]) byId(id).oninput = filter;
byId("tick-all").onclick = () => {
  matching.forEach(tick);
  draw();
};
byId("clear").onclick = () => {
  ticked.clear();
  draw();
};
byId("more").onclick = () => {
  shown += PAGE;
  draw();
};
byId("save").onclick = save;
filter();
