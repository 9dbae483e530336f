// Plots, as SVG. Text from runs only ever becomes text nodes: nothing on this page is parsed as HTML.

function build(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.filter(Boolean));
  return node;
}
const html = (name, attributes, ...children) => build(document.createElement(name), attributes, children);
const svg = (name, attributes, ...children) =>
  build(document.createElementNS("http://www.w3.org/2000/svg", name), attributes, children);

// Marks are pieces of one path for each kind, which stays quick with thousands of runs.
const circle = (r) => (x, y) => `M${x - r} ${y}a${r} ${r} 0 1 0 ${2 * r} 0a${r} ${r} 0 1 0 ${-2 * r} 0`;
const cross = (x, y) => `M${x - 3} ${y - 3}l6 6m0 -6l-6 6`;
const diamond = (x, y) => `M${x} ${y - 3}l3 3l-3 3l-3 -3z`;
const arrow = (x, y) => `M${x} ${y - 2}l2.5 4h-5z`;
const dash = (x, y) => `M${x - 7} ${y}h14`;
const block = (x, y) => `M${x - 7} ${y - 5}h14v10h-14z`;
const steps = (points) => points.flatMap(([x, y], at) => (at ? [[x, points[at - 1][1]], [x, y]] : [[x, y]]));

function ticks(low, high, count, smallest = 0) {
  const rough = Math.max((high - low) / count, smallest), power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= 0.8 * rough);
  const first = Math.ceil(low / step), decimals = Math.min(12, Math.max(0, -Math.floor(Math.log10(step))));
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, at) => ((first + at) * step).toFixed(decimals));
}

function frame(width, height, label, [right, low, high], smallestStep) {
  const rows = ticks(low, high, height / 60), left = 12 + 7 * Math.max(...rows.map((tick) => tick.length));
  const x = (value) => +(left + 8 + (value / right) * (width - left - 22)).toFixed(1);
  const y = (value) => +(8 + ((high - value) / (high - low)) * (height - 34)).toFixed(1);
  const marks = svg("svg", { width, height: height - 20 }); // which clips what falls outside
  const node = svg("svg", { width, height, role: "img", "aria-label": label },
    svg("path", { class: "grid", d: rows.map((tick) => `M${left} ${y(tick)}H${width}`).join("") }),
    ...rows.map((tick) => svg("text", { x: left - 8, y: y(tick) + 4, "text-anchor": "end" }, tick)),
    ...ticks(0, right, width / 90, smallestStep).map((tick) =>
      svg("text", { x: x(tick), y: height - 5, "text-anchor": "middle" }, tick)),
    marks);
  const legend = html("div", { class: "legend" });
  function add(kind, name, sample, d) {
    if (!d) return;
    marks.append(svg("path", { class: kind, d }));
    legend.append(html("span", {}, svg("svg", { width: 16, height: 14 }, svg("path", { class: kind, d: sample(8, 7) })), name));
  }
  const line = (points) => "M" + points.map(([a, b]) => `${x(a)} ${y(b)}`).join("L");
  return { node, legend, x, y, add, line };
}

function whenSized(figure, draw) {
  let drawn = 0;
  new ResizeObserver(([{ contentRect }]) => {
    const width = Math.floor(contentRect.width);
    if (width && width !== drawn) requestAnimationFrame(() => figure.replaceChildren(...draw((drawn = width))));
  }).observe(figure);
}

function plotProgress(width, progress, numbered, describe, open) {
  const { best, level, repeats, noise, band, low, high } = progress;
  const range = [Math.max(numbered.length - 0.7, 1), low, high];
  const { node, legend, x, y, add, line } = frame(width, width < 600 ? 260 : 340, "val_bpb by run", range, 1);
  const place = (number, score) => [x(number), y(Math.min(score ?? low, high))];
  const places = numbered.map((run) => place(run.number, run.score));
  const dots = (kind, name, mark, test) =>
    add(kind, name, mark, numbered.filter(test).map((run) => mark(...places[run.number])).join(""));
  const edge = (side) => steps(level).map(([number, score]) => [number, score + side * noise]);
  const isKept = (run) => run.score && run.status === "keep", size = numbered.length > 5 * width ** 0.7 ? 0.6 : 1;

  if (noise) add("band", band, block, line([...edge(1), ...edge(-1).reverse()]));
  dots("other", "not kept", circle(2.5 * size), (run) => run.score && run.score <= high && !isKept(run));
  dots("beyond", "off the scale", arrow, (run) => run.score > high);
  dots("failed", "no score", cross, (run) => !run.score);
  add("again", "repeat", diamond, repeats.map((point) => diamond(...place(...point))).join(""));
  add("best", "running best", dash, line(steps(best)));
  dots("unsure", "kept, within noise", circle(4 * size), (run) => run.isWithinNoise);
  dots("sure", "kept", circle(5 * size), (run) => isKept(run) && !run.isWithinNoise);

  const caption = html("figcaption", {}, "Point at a run to name it, and click to open it.");
  const pointer = node.appendChild(svg("path", { class: "pointer" }));
  function nearest(event) {
    const box = node.getBoundingClientRect();
    const distances = places.map(([a, b]) => Math.hypot(box.x + a - event.clientX, box.y + b - event.clientY));
    return numbered[distances.indexOf(distances.reduce((a, b) => Math.min(a, b)))];
  }
  node.onpointermove = (event) => {
    const run = nearest(event);
    pointer.setAttribute("d", circle(7)(...places[run.number]));
    caption.textContent = describe(run);
  };
  node.onclick = (event) => open(nearest(event));
  return [legend, node, caption];
}

// Each group is [kind, name, curves]. The first steep fall is clipped, or it would flatten the rest.
function plotCurves(width, height, groups) {
  const curves = groups.flatMap(([, , each]) => each);
  const right = Math.max(...curves.map((curve) => curve.at(-1)[0])) || 1;
  const losses = curves.flatMap((curve) => curve.slice(Math.floor(curve.length / 10)).map(([, loss]) => loss));
  const low = losses.reduce((a, b) => Math.min(a, b)), high = losses.reduce((a, b) => Math.max(a, b));
  const span = high - low || Math.abs(high) || 1, range = [right, low - 0.05 * span, high + 0.1 * span];
  const { node, legend, add, line } = frame(width, height, "Training loss by second", range);
  for (const [kind, name, each] of groups) add(kind, name, dash, each.map(line).join(""));
  return [legend, node];
}
