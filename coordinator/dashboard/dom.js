// Views are trees of plain objects, patched into the page so that focus, selection and scrolling
// survive a refresh. A string always becomes a text node: nothing here parses HTML.

const SVG = "http://www.w3.org/2000/svg";
const drawn = new WeakMap();

/** `h("a.button", { href }, ...children)`. The attributes may be left out. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const hasAttributes = children[0]?.constructor === Object;
  const { key, ...attributes } = hasAttributes ? children.shift() : {};
  attributes.class = [...classes, attributes.class].filter(Boolean).join(" ") || null;
  return new View(tag, key, attributes, children);
}

// A class, so that no JSON from outside can pass for an element.
class View {
  constructor(tag, key, attributes, children) {
    Object.assign(this, { tag, key, attributes, children });
  }
}

/** Makes the children of `parent` match `views`. */
export function draw(parent, ...views) {
  const old = [...parent.childNodes];
  const identity = (view, index) => (view?.key === undefined ? index : `key ${view.key}`);
  const spare = new Map(old.map((node, index) => [identity(drawn.get(node), index), node]));
  const nodes = views.flat(Infinity).map((view, index) => {
    const node = spare.get(identity(view, index));
    spare.delete(identity(view, index));
    return view instanceof View ? element(parent, node, view) : text(node, view);
  });
  const kept = new Set(nodes);
  for (const node of old) if (!kept.has(node)) node.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

// What is absent leaves an empty text, so that its siblings keep their places.
function text(node, value) {
  const data = value == null || value === false ? "" : String(value);
  if (!(node instanceof Text)) return new Text(data);
  if (node.data !== data) node.data = data;
  return node;
}

function element(parent, candidate, view) {
  const namespace = view.tag === "svg" ? SVG : parent.namespaceURI;
  const fits = drawn.get(candidate)?.tag === view.tag;
  const node = fits ? candidate : document.createElementNS(namespace, view.tag);
  const before = drawn.get(node)?.attributes ?? {};
  for (const name of Object.keys({ ...before, ...view.attributes })) {
    const value = view.attributes[name];
    if (value === before[name]) continue;
    if (name.startsWith("on")) node[name] = value ?? null;
    // The content security policy allows styles only by this way.
    else if (name === "style") node.style.cssText = value ?? "";
    else if (value == null || value === false) node.removeAttribute(name);
    else node.setAttribute(name, value === true ? "" : value);
  }
  drawn.set(node, view);
  draw(node, view.children);
  return node;
}
