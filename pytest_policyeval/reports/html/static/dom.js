// Small builders. Strings become text nodes, so users' text is never parsed as markup.

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else node.setAttribute(name, value);
  }
  node.append(...children.flat(Infinity).filter(Boolean));
  return node;
}

function element(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

function svgElement(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

function button(attributes, ...children) {
  return element("button", { type: "button", ...attributes }, children);
}

function replaceContent(node, ...children) {
  node.replaceChildren();
  fill(node, {}, children);
}

function grouped(count) {
  return count.toLocaleString("en-US");
}

/** Steps through a list a page at a time, and calls `turn` with the position at which the new page starts. */
class Pager {
  constructor(turn) {
    this.previous = button({ click: () => turn(this.start - this.size), "aria-label": "Previous page" }, "‹");
    this.next = button({ click: () => turn(this.start + this.size), "aria-label": "Next page" }, "›");
    this.label = element("span", { role: "status" });
    this.node = element("div", { class: "pager" }, this.label, this.previous, this.next);
  }

  show(start, size, total, label) {
    Object.assign(this, { start, size });
    this.label.textContent = label;
    this.previous.hidden = this.next.hidden = total <= size;
    this.previous.disabled = start === 0;
    this.next.disabled = start + size >= total;
  }
}
