// Steps as ribbons, from the nodes where replicas are now to those where they will be.

import { h } from "./dom.js";
import { counted, naturally, number, sum } from "./format.js";
import { kindOf } from "./steps.js";
import { dot } from "./widgets.js";

/** With more steps, one ribbon stands for all that go the same way. */
const MAX_NAMED = 24;
const MAX_BOXES = 9;
const [ROW, ROW_GAP, PADDING, BOX_GAP, LEAST_BOX, BUNDLE_HEIGHT] = [24, 4, 10, 10, 46, 320];

/** One box for each node on this side. The least busy ones share a box, if there are too many. */
function boxesOf(steps, side, most) {
  const byNode = [...Map.groupBy(steps, (step) => step[side])];
  const nodes = byNode.filter(([name]) => name !== null);
  nodes.sort((a, b) => b[1].length - a[1].length || naturally(a[0], b[0]));
  const folded = nodes.length > most ? nodes.splice(most - 1) : [];
  nodes.sort((a, b) => naturally(a[0], b[0]));
  const boxes = nodes.map(([name]) => ({ name, nodes: [name] }));
  if (folded.length > 0) {
    boxes.push({
      name: counted(folded.length, "other node"),
      nodes: folded.map(([name]) => name),
      isVague: true,
    });
  }
  if (byNode.some(([name]) => name === null)) {
    boxes.push({ name: side === "from" ? "New" : "Stopped", nodes: [null], isVague: true });
  }
  return boxes.map((box, index) => ({ ...box, index, ribbons: [] }));
}

function ribbonsOf(steps, sides, isNamed) {
  const [left, right] = sides.map(
    (boxes) => new Map(boxes.flatMap((box) => box.nodes.map((node) => [node, box]))),
  );
  const way = (step, index) =>
    isNamed ? index : `${left.get(step.from).index} ${right.get(step.to).index} ${step.kind}`;
  return [...Map.groupBy(steps, way).values()].map((bundle) => ({
    step: bundle[0],
    count: bundle.length,
    boxes: [left.get(bundle[0].from), right.get(bundle[0].to)],
    tops: [],
    height: isNamed ? ROW : Math.max((BUNDLE_HEIGHT * bundle.length) / steps.length, 2),
  }));
}

/** Gives each box and each end of a ribbon its place, and returns the column's height. */
function stack(boxes, ribbons, side, gap) {
  // In the order of their other ends, so that ribbons cross as little as may be.
  const ordered = ribbons.toSorted((a, b) => a.boxes[1 - side].index - b.boxes[1 - side].index);
  for (const ribbon of ordered) ribbon.boxes[side].ribbons.push(ribbon);
  let top = 0;
  for (const box of boxes) {
    const content = sum(box.ribbons, (ribbon) => ribbon.height + gap) - gap;
    box.height = Math.max(content + 2 * PADDING, LEAST_BOX);
    let next = top + (box.height - content) / 2;
    for (const ribbon of box.ribbons) {
      ribbon.tops[side] = next;
      next += ribbon.height + gap;
    }
    top += box.height + BOX_GAP;
  }
  return top - BOX_GAP;
}

const nameOf = ({ service, slot }) => (slot == null ? service : `${service}/${slot}`);

function ribbonView({ step, count, boxes, tops, height }, offsets, isNamed) {
  const [a, b] = tops.map((top, side) => top + offsets[side]);
  const [c, d] = [a + height, b + height];
  const { tone, label } = kindOf(step.kind);
  const what = isNamed ? nameOf(step) : counted(count, "replica");
  return h(
    "path.ribbon",
    { class: tone, d: `M0 ${a}C50 ${a} 50 ${b} 100 ${b}V${d}C50 ${d} 50 ${c} 0 ${c}Z` },
    h("title", `${what} ${label}: ${boxes[0].name} → ${boxes[1].name}`),
  );
}

function boxView(box, isNamed, newNodes) {
  const row = ({ step }) =>
    h("span.step", { class: kindOf(step.kind).tone }, dot(step.service), h("span", nameOf(step)));
  const isNew = !box.isVague && newNodes.has(box.name);
  return h(
    "div.box",
    { class: (box.isVague || isNew) && "vague", style: `height: ${box.height}px` },
    h("strong", { title: box.name }, box.name, isNew && h("span.muted", " (new)")),
    isNamed
      ? h("div.steps", box.ribbons.map(row))
      : h("span.total", number(sum(box.ribbons, (ribbon) => ribbon.count))),
  );
}

/** `newNodes` has the names of those that do not exist yet. */
export function picture(steps, newNodes) {
  const isNamed = steps.length <= MAX_NAMED;
  const sides = ["from", "to"].map((side) => boxesOf(steps, side, isNamed ? MAX_NAMED : MAX_BOXES));
  const ribbons = ribbonsOf(steps, sides, isNamed);
  const heights = sides.map((boxes, side) => stack(boxes, ribbons, side, isNamed ? ROW_GAP : 0));
  const height = Math.max(...heights);
  const offsets = heights.map((own) => (height - own) / 2);
  const [left, right] = sides.map((boxes) => boxes.map((box) => boxView(box, isNamed, newNodes)));
  return h(
    "div.picture",
    h("h3", "Before"),
    h("span"),
    h("h3", "After"),
    h("div.boxes.from", left),
    h(
      "svg",
      {
        viewBox: `0 0 100 ${height}`,
        height,
        preserveAspectRatio: "none",
        role: "img",
        "aria-label": "Each step is also listed under Changes",
      },
      ribbons.map((ribbon) => ribbonView(ribbon, offsets, isNamed)),
    ),
    h("div.boxes.to", right),
  );
}
