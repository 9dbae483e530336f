// The kept changes, the table of runs, and the details that both open.

const AT_ONCE = 2500, MOST_OPEN = 8, MOST_FILTERS = 12;
const find = (selector) => document.querySelector(selector);
const overview = JSON.parse(find("#overview").textContent), runs = JSON.parse(find("#entries").textContent);
const byId = new Map(runs.map((run) => [run.id, run])), numbered = overview.numbered.map((id) => byId.get(id));

numbered.forEach((run, number) => (run.number = number));
for (const number of overview.withinNoise) numbered[number].isWithinNoise = true;
const keeps = [];
runs.forEach((run, order) => {
  run.order = order;
  run.kind = run.number === undefined && run.status === "crash" ? "repaired" : run.status;
  run.against = keeps.at(-1 - (run.behind ?? 0));
  if (run.status === "keep") keeps.push(run);
});

const fixed = (score) => (score ? score.toFixed(6) : "–");
const signed = (change) => (change === null ? "" : (change < 0 ? "−" : "+") + Math.abs(change).toFixed(6));
const quiet = (text, name = "p") => text && html(name, { class: "quiet" }, text);
const hasCurve = (run) => run?.curve?.length > 1;
const showCommand = (run) => `nightlab show ${run.commit} --tag ${overview.night}`;
const reveal = (section) => (find(section).hidden = false);

function diffOf(run) {
  const kinds = { "+": "added", "-": "removed", "@": "quiet" };
  const lines = run.diff.split("\n").map((line) => html("span", { class: kinds[line[0]] ?? "" }, line || " "));
  return [
    run.diff && html("pre", { class: "diff" }, ...lines),
    quiet(run.isDiffCut && `The diff is cut short. For all of it: ${showCommand(run)}`),
  ];
}

function curveOf(run) {
  const figure = html("figure", {}), groups = [["this", "this run", [run.curve]]];
  if (hasCurve(run.against)) groups.unshift(["first", `run ${run.against.number}, the incumbent then`, [run.against.curve]]);
  whenSized(figure, (width) => plotCurves(width, 190, groups));
  return [html("h3", {}, "Training loss by second"), figure];
}

function logOf(run) {
  const log = html("pre", { class: "log" }, html("span", {}, run.log));
  requestAnimationFrame(() => (log.scrollTop = log.scrollHeight));
  const more = run.status === "repeat" || run.status === "disturbed" ? "" : `. For more: ${showCommand(run)} --log`;
  return [html("h3", {}, run.isLogCut ? `End of the log${more}` : "Log"), run.log && log];
}

function detailOf(run) {
  if (!overview.night) return html("div", { class: "detail" }, quiet(`Commit ${run.commit || "unknown"}. A results file holds no diff or log.`));
  const crashed = byId.get(run.repairs);
  return html("div", { class: "detail" },
    html("p", {}, run.verdict),
    quiet(`Commit ${run.commit}, proposed by ${run.proposer}. ${run.facts}`),
    quiet(run.memo && `Memo: ${run.memo}`),
    ...diffOf(run),
    ...(hasCurve(run) ? curveOf(run) : []),
    ...(run.log || run.isLogCut ? logOf(run) : []),
    ...(crashed ? [html("h3", {}, "It repairs this earlier attempt"), detailOf(crashed)] : []));
}

// Fills `parent` a part at a time, and returns a function that shows at least so many items.
function fill(parent, button, items, make) {
  let count = 0;
  function extend(least) {
    for (; count < Math.min(least, items.length); count++) parent.append(make(items[count]));
    button.hidden = count === items.length;
    button.textContent = `Show more (${(items.length - count).toLocaleString("en")} left)`;
  }
  parent.replaceChildren();
  button.onclick = () => extend(count + AT_ONCE);
  extend(AT_ONCE);
  return extend;
}

function keptChange(run, isOpen) {
  const remarks = [run.isWithinNoise && "within noise", run.repairs && "repaired", run.proposer].filter(Boolean);
  const line = [
    quiet(`run ${run.number}`, "span"),
    html("span", {}, run.description),
    html("span", { class: "quiet" }, remarks.join(" · ")),
    html("span", { class: run.isWithinNoise || run.change >= 0 ? "" : "gain" }, signed(run.change)),
  ];
  const details = html("details", {}, html("summary", {}, ...line));
  const body = () => (overview.night ? html("div", { class: "detail" }, quiet(run.verdict), ...diffOf(run)) : detailOf(run));
  details.addEventListener("toggle", () => details.append(body()), { once: true });
  details.open = isOpen;
  return details;
}

const table = { key: "order", direction: 1, hidden: new Set(overview.night ? ["repeat", "disturbed", "overtaken", "repaired"] : []) };
const search = find("#runs input"), rows = new Map();

function rowOf(run) {
  const cell = (name, content) => html("td", { class: name }, content);
  const label = run.kind + (run.isWithinNoise ? " ~ noise" : "");
  const row = html("tr", { class: "row" },
    cell("run", String(run.number ?? "")),
    cell("status", html("span", { class: "tag", "data-kind": run.kind }, label)),
    cell("score", fixed(run.score)),
    cell("change", signed(run.change)),
    cell("description", html("button", { "aria-expanded": false }, run.description, quiet(run.repairs && " (repaired)", "span"))),
    overview.night && cell("proposer", run.proposer),
    cell("commit", run.commit));
  row.onclick = () => toggle(run);
  rows.set(run, row);
  return row;
}

function toggle(run, mustOpen) {
  const row = rows.get(run), wasOpen = row.nextElementSibling?.matches(".opened");
  if (wasOpen) row.nextElementSibling.remove();
  if (mustOpen || !wasOpen) row.after(html("tr", { class: "opened" }, html("td", { colspan: row.cells.length }, detailOf(run))));
  row.querySelector("button").ariaExpanded = Boolean(mustOpen || !wasOpen);
}

function compare(first, second) {
  const a = first[table.key], b = second[table.key];
  if (a === null || b === null) return (a === null) - (b === null); // no score is last either way
  return table.direction * (typeof a === "string" ? a.localeCompare(b) : a - b);
}

function drawTable() {
  const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
  const text = (run) => [run.description, run.kind, run.commit, run.proposer, run.verdict].join(" ").toLowerCase();
  table.shown = runs.filter((run) => !table.hidden.has(run.kind) && words.every((word) => text(run).includes(word))).sort(compare);
  table.extend = fill(find("#runs tbody"), find("#runs .more"), table.shown, rowOf);
  find("#runs h2 small").textContent = `${table.shown.length.toLocaleString("en")} of ${runs.length.toLocaleString("en")} shown`;
  for (const button of document.querySelectorAll(".filters button")) button.ariaPressed = !table.hidden.has(button.value);
  for (const button of document.querySelectorAll("th button")) {
    button.parentNode.ariaSort = button.dataset.key !== table.key ? null : table.direction > 0 ? "ascending" : "descending";
  }
}

function openInTable(run) {
  if (!table.shown.includes(run)) {
    search.value = "";
    table.hidden.delete(run.kind);
    drawTable();
  }
  table.extend(table.shown.indexOf(run) + 1);
  toggle(run, true);
  rows.get(run).scrollIntoView();
}

function startTable() {
  const counts = new Map();
  for (const run of runs) counts.set(run.kind, (counts.get(run.kind) ?? 0) + 1);
  const isAside = (kind) => table.hidden.has(kind);
  for (const [kind, count] of [...counts].sort(([a], [b]) => isAside(a) - isAside(b)).slice(0, MOST_FILTERS)) {
    find(".filters").appendChild(html("button", { value: kind }, `${kind} ${count.toLocaleString("en")}`)).onclick = () => {
      if (!table.hidden.delete(kind)) table.hidden.add(kind);
      drawTable();
    };
  }
  for (const button of document.querySelectorAll("th button")) {
    button.onclick = () => {
      table.direction = table.key === button.dataset.key ? -table.direction : 1;
      table.key = button.dataset.key;
      drawTable();
    };
  }
  search.oninput = drawTable;
  drawTable();
  reveal("#runs");
}

if (overview.progress) {
  const describe = (run) => `Run ${run.number} · ${run.kind} · ${fixed(run.score)} · ${run.description}`;
  whenSized(find("#progress figure"), (width) => plotProgress(width, overview.progress, numbered, describe, openInTable));
  reveal("#progress");
}
const kept = overview.changesKept.map((number) => numbered[number]);
if (kept.length) {
  const largest = overview.night ? [...kept].sort((a, b) => a.change - b.change).slice(0, MOST_OPEN) : [];
  fill(find("#kept .list"), find("#kept .more"), kept, (run) => keptChange(run, largest.includes(run)));
  reveal("#kept");
}
const curves = (some) => some.filter(hasCurve).map((run) => run.curve);
const groups = [
  ["between", "earlier keeps", curves(kept.slice(-21, -1))],
  ["first", "baseline", curves(numbered.slice(0, 1))],
  ["this", `run ${kept.at(-1)?.number}, the last keep`, curves(kept.slice(-1))],
];
if (groups.some(([, , each]) => each.length)) {
  whenSized(find("#curves figure"), (width) => plotCurves(width, width < 600 ? 220 : 280, groups));
  reveal("#curves");
}
if (runs.length) startTable();
