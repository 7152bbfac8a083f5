// Tokens on the page. Users' text only ever goes into textContent.
const byId = (id) => document.getElementById(id);
const clamp = (index, count) => Math.max(0, Math.min(count - 1, index));
const format = (value) => (value === null ? "NaN" : value >= 100 ? value.toFixed(0) : value.toPrecision(3));

function element(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

// Each mark is a share of the width, and its label.
function setTicks(box, marks) {
  box.replaceChildren(...marks.map(([share, label]) => {
    const tick = element("span", label);
    tick.style.left = `${100 * share}%`;
    return tick;
  }));
}

// A sequence's tokens, or a picture's patches after the few tokens that a vision model puts first.
class TextPanel {
  constructor(box) {
    Object.assign(this, { box, marked: [] });
  }

  show(text, count) {
    if (text === this.text) return;
    this.text = text;
    this.spans = Array.from({ length: count }, (_, index) => Object.assign(element("span", tokenOf(text, index)), { index }));
    const side = Math.floor(Math.sqrt(count));
    this.firstPatch = data.picture && !Array.isArray(data.texts[text]) && count - side * side <= 5 ? count - side * side : count;
    const grid = element("div", "", "patches");
    grid.style.cssText = `grid-template-columns: repeat(${side}, 1fr); background-image: url(${data.picture})`;
    this.box.replaceChildren();
    for (const span of this.spans) (span.index < this.firstPatch ? this.box : grid).append(span);
    if (this.firstPatch < count) this.box.append(grid);
  }

  shade(row, chosen) {
    for (const span of this.marked) span.style.cssText = span.className = span.title = "";
    this.marked = [];
    let largest = 0;
    let largestPatch = 0;
    for (const [index, weight] of row) {
      largest = Math.max(largest, weight);
      if (index >= this.firstPatch) largestPatch = Math.max(largestPatch, weight);
    }
    for (const span of this.spans.slice(this.firstPatch)) {
      if (row.size) span.style.background = `rgba(0, 0, 0, ${0.85 * (1 - Math.sqrt((row.get(span.index) ?? 0) / largestPatch || 0))})`;
    }
    for (const [index, weight] of row) {
      const span = this.spans[index];
      const strength = Math.sqrt(weight / largest) || 0;
      span.title = format(weight);
      if (index < this.firstPatch) span.style.cssText = `background: rgba(0, 114, 178, ${strength}); color: ${strength > 0.7 ? "#fff" : "inherit"}`;
      this.marked.push(span);
    }
    if (chosen === null) return;
    const span = this.spans[chosen];
    span.className = "chosen";
    this.marked.push(span);
    const offset = span.getBoundingClientRect().top - this.box.getBoundingClientRect().top;
    if (offset < 0 || offset > this.box.clientHeight - 20) this.box.scrollTop += offset - this.box.clientHeight / 2;
  }
}
