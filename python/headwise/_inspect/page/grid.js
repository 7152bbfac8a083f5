// A layer × head grid of one statistic. Its last column is each layer's mean.
class HeadGrid {
  constructor(table, entries, means, pick) {
    Object.assign(this, { table, pick, rows: means.map((mean) => [...entries.filter((entry) => entry.layer === mean.layer), mean]) });
    const heads = Math.max(...this.rows.map((row) => row.length - 1));
    const step = Math.ceil(heads / 16);
    const labels = Array.from({ length: heads }, (_, head) => (head % step ? "" : head));
    table.createTHead().insertRow().append(...["", ...labels, "mean"].map((label) => element("th", label)));
    const body = table.createTBody();
    this.rows.forEach((row, number) => {
      const line = body.insertRow();
      line.append(element("th", number));
      for (const entry of row) {
        while (entry.index === "mean" && line.cells.length <= heads) line.insertCell();
        entry.button = line.insertCell().appendChild(element("button"));
        entry.button.addEventListener("click", () => pick(entry));
      }
    });
  }

  colour(name, label) {
    const entries = this.rows.flat();
    const top = entries.reduce((largest, entry) => Math.max(largest, entry.head.stats[name] || 0), 0);
    this.table.caption.textContent = `Layers down, heads across: ${label}, from 0 (dark) to ${format(top)}`;
    for (const { button, head, number, index } of entries) {
      button.style.background = `rgb(${data.colours[Math.round((255 * head.stats[name]) / top) || 0] ?? data.colours[0]})`;
      button.title = `${number}.${index}: ${format(head.stats[name])}`;
    }
  }

  mark(chosen) {
    for (const entry of this.rows.flat()) {
      entry.button.setAttribute("aria-pressed", entry === chosen);
      entry.button.tabIndex = entry === chosen ? 0 : -1;
    }
  }

  move(from, down, right) {
    const row = this.rows[clamp(from.number + down, this.rows.length)];
    const entry = row[clamp(this.rows[from.number].indexOf(from) + right, row.length)];
    this.pick(entry);
    entry.button.focus();
  }
}
