// The node map: a labelled tile for each of a few nodes, and a painted cell for each of many.

import { h, svg, update } from "./dom.js";
import { follow } from "./feed.js";
import { RESOURCES, clock, count, percent, plural } from "./format.js";
import { bar, link, note, panel, problem, table } from "./parts.js";

const EVERY_MS = 5000;
const MOST_TILES = 48;
const MOST_CLOSURES = 50;
const HEIGHT = 190; // What the cells aim to fill.
// What is drawn over a closed node, in a unit square.
const MARKS = {
  down: "M.2 .2L.8 .8M.8 .2L.2 .8",
  silent: "M.2 .5H.8",
  drained: "M.2 .8L.8 .2",
  held: "M.35 .2V.8M.65 .2V.8",
  reserved: "M.25 .25H.75V.75H.25z",
};

const mark = (closed) =>
  svg("svg", { class: `mark ${closed}`, viewBox: "0 0 1 1", "aria-hidden": "true" }, svg("path", { d: MARKS[closed] }));

export function nodeMap(signal) {
  const options = Object.entries(RESOURCES).map(([value, { title }]) => h("option", { value }, title));
  const resource = h("select", { "aria-label": "Resource" }, options);
  const partition = h("select", { "aria-label": "Partition" });
  const name = h("input", { type: "search", "aria-label": "Find nodes", placeholder: "Find nodes…" });
  const controls = h("div", { class: "controls" }, name, partition, resource);
  const [above, tiles, below] = ["", "tiles", ""].map((kind) => h("div", { class: kind }));
  const canvas = h("canvas", { role: "img", hidden: true });
  const tip = h("div", { class: "tip", hidden: true });
  const frame = h("div", { class: "map" }, tiles, canvas, tip);
  let map, at, error, nodeAt;

  function draw() {
    update(above, error && problem(`The nodes cannot be read: ${error}.`));
    if (!map) return;
    const wanted = name.value.trim().toLowerCase();
    const nodes = map.nodes.filter(
      (node) =>
        node.name.toLowerCase().includes(wanted) &&
        (!partition.value || node.partitions.includes(partition.value)) &&
        node[resource.value][0] > 0,
    );
    const few = nodes.length <= MOST_TILES;
    update(tiles, few && nodes.map((node) => tile(node, resource.value)));
    canvas.hidden = few;
    canvas.ariaLabel = `A map of ${plural(nodes.length, "node")}. Narrow it to get a list.`;
    if (!few) nodeAt = paint(canvas, frame.clientWidth, nodes, resource.value);
    update(below, legend(nodes, few, at), closures(map.closures));
  }

  canvas.onpointerleave = () => (tip.hidden = true);
  canvas.onpointermove = ({ offsetX, offsetY }) => {
    const node = nodeAt(offsetX, offsetY);
    tip.hidden = !node;
    if (!node) return;
    update(tip, tile(node, resource.value));
    tip.style.left = `${Math.min(offsetX + 12, frame.clientWidth - tip.offsetWidth)}px`;
    tip.style.top = `${offsetY - tip.offsetHeight - 12}px`;
  };
  canvas.onclick = ({ offsetX, offsetY }) => {
    const node = nodeAt(offsetX, offsetY);
    if (node) location.hash = link("jobs", { node: node.name }).hash;
  };
  controls.oninput = draw;
  const resized = new ResizeObserver(() => requestAnimationFrame(draw));
  resized.observe(above);
  signal.addEventListener("abort", () => resized.disconnect());
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw, { signal });
  follow("nodes", EVERY_MS, signal, (known) => {
    ({ data: map, at, error } = known);
    const names = new Set(map?.nodes.flatMap((node) => node.partitions));
    update(partition, h("option", { value: "" }, "All partitions"), [...names].map((value) => h("option", { value }, value)));
    draw();
  });
  return panel("Nodes", controls, above, frame, below);
}

function tile(node, resource) {
  const [offered, booked, used] = node[resource];
  const { title, amount } = RESOURCES[resource];
  const line = (kind, part) => [
    h("span", { class: "note" }, kind),
    bar(kind, part, offered),
    h("span", { class: "number" }, part === null ? "–" : percent(part, offered)),
  ];
  const measured = used === null ? "use not measured" : `${amount(used)} used`;
  const element = link(
    "jobs",
    { node: node.name },
    h("span", { class: "name" }, h("strong", {}, node.name), h("span", { class: "note" }, `${amount(booked)} / ${amount(offered)}`)),
    line("booked", booked),
    line("used", used),
    node.closed && h("span", { class: "why" }, mark(node.closed), [node.closed, node.why].filter(Boolean).join(": ")),
  );
  element.className = `tile ${node.closed ?? ""}`;
  element.title = `${title}: ${amount(offered)} offered, ${amount(booked)} booked, ${measured}`;
  return element;
}

/** Booked fills a cell's left half and used its right. Returns what finds the node at a point. */
function paint(canvas, width, nodes, resource) {
  const step = Math.min(Math.max(Math.floor(Math.sqrt((width * HEIGHT) / nodes.length)), 9), 36);
  const size = step - (step > 16 ? 4 : 1);
  const columns = Math.max(Math.floor(width / step), 1);
  const height = step * Math.ceil(nodes.length / columns);
  [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
  const pen = canvas.getContext("2d");
  const style = getComputedStyle(canvas);
  const names = ["track", "booked", "used", "panel", ...Object.keys(MARKS)];
  const colours = Object.fromEntries(names.map((one) => [one, style.getPropertyValue(`--${one}`)]));
  const fill = (colour, left, across, up) => {
    pen.fillStyle = colours[colour];
    pen.fillRect(left, 1, across, -Math.min(up, 1));
  };
  const scale = size * devicePixelRatio;
  pen.lineWidth = 0.14;
  nodes.forEach((node, i) => {
    const [offered, booked, used] = node[resource];
    const [x, y] = [i % columns, Math.floor(i / columns)].map((n) => n * step * devicePixelRatio);
    pen.setTransform(scale, 0, 0, scale, x, y);
    if (node.closed) {
      fill(node.closed, 0, 1, 1);
      pen.strokeStyle = colours.panel;
      pen.stroke(new Path2D(MARKS[node.closed]));
    } else {
      fill("track", 0, 1, 1);
      fill("booked", 0, 0.5, booked / offered);
      fill("used", 0.5, 0.5, used / offered);
    }
  });
  return (x, y) => x < columns * step && nodes[Math.floor(y / step) * columns + Math.floor(x / step)];
}

function legend(nodes, few, at) {
  const kinds = Object.keys(MARKS).filter((kind) => nodes.some((node) => node.closed === kind));
  return h(
    "p",
    { class: "legend note" },
    !few && [
      h("span", { class: "key booked" }, "left: booked"),
      h("span", { class: "key used" }, "right: used"),
      kinds.map((kind) => h("span", {}, mark(kind), kind)),
    ],
    h("span", {}, `${plural(nodes.length, "node")} · read at ${clock(at)}`),
  );
}

function closures(rows) {
  const columns = [
    ["Closed", (row) => [mark(row.closed), row.closed], "nowrap"],
    ["Count", (row) => count(row.count), "number"],
    ["Nodes", (row) => h("code", {}, row.nodes), "text"],
    ["Why", (row) => row.why, "text"],
  ];
  const more = rows.length - MOST_CLOSURES;
  return [
    rows.length > 0 && table(columns, rows.slice(0, MOST_CLOSURES)),
    more > 0 && note(`And ${count(more)} more, which `, h("code", {}, "sinfo -R"), " lists."),
  ];
}
