// A cell for each episode, on a canvas. A large run is paged, because smaller cells could differ only in colour.

const GRID_ROWS = 16;
const GRID_COLUMNS = [50, 25, 20, 10];
// In CSS pixels.
const SMALLEST_CELL = 15;
const ROOMY_CELL = 28;

/** Measures every grid before it draws any, because each measurement after a drawing lays out the page again. */
function fitGrids(grids) {
  const widths = grids.map((grid) => grid.root.clientWidth);
  grids.forEach((grid, index) => {
    if (grid.width !== widths[index] || grid.pixelRatio !== devicePixelRatio) grid.draw(widths[index]);
  });
}

class Grid {
  constructor(root, episodes) {
    this.root = root;
    this.episodes = episodes;
    this.canvas = element("canvas", {
      tabindex: 0,
      role: "application",
      "aria-label": "Episodes. The arrow keys choose one.",
      click: (event) => this.choose(this.episodeUnder(event)),
      mousemove: (event) => this.describe(this.episodeUnder(event)),
      keydown: (event) => this.press(event),
    });
    this.pager = new Pager((start) => episodes.select(start));
    const legend = element("div", { class: "legend" }, episodes.marksInUse().map((mark) => this.legendEntry(mark)));
    root.append(element("div", { class: "toolbar" }, legend, this.pager.node), this.canvas);
    const draw = () => this.draw(this.width);
    episodes.addEventListener("select", draw);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
  }

  legendEntry(mark) {
    const { episodes } = this;
    const toNext = () => {
      for (let ahead = 1; ahead <= episodes.length; ahead++) {
        const episode = (episodes.selected + ahead) % episodes.length;
        if (episodes.has(mark, episode)) return episodes.select(episode);
      }
    };
    return button(
      { click: toNext, title: "Go to the next one", "data-mark": mark },
      element("i", { class: `swatch ${mark}`, "aria-hidden": true }, mark !== "succeeded" && MARKS[mark].sign),
      `${episodes.title(mark)} `,
      element("b", {}, episodes.counts[mark]),
    );
  }

  draw(width) {
    const { canvas, episodes } = this;
    this.width = width;
    this.pixelRatio = devicePixelRatio;
    this.columns = GRID_COLUMNS.find((columns) => width / columns >= SMALLEST_CELL) ?? GRID_COLUMNS.at(-1);
    this.cell = Math.min(width / this.columns, ROOMY_CELL);
    const size = this.columns * GRID_ROWS;
    this.start = episodes.selected - (episodes.selected % size);
    this.end = Math.min(this.start + size, episodes.length);
    const label = episodes.length > size ? `Episodes ${this.start} to ${this.end - 1}` : "";
    this.pager.show(this.start, size, episodes.length, label);

    const height = Math.ceil((this.end - this.start) / this.columns) * this.cell;
    canvas.width = Math.round(width * devicePixelRatio);
    canvas.height = Math.round(height * devicePixelRatio);
    const pen = canvas.getContext("2d");
    const style = getComputedStyle(canvas);
    const colour = (name) => style.getPropertyValue(`--${name}`);
    const scale = this.cell * devicePixelRatio;
    for (let episode = this.start; episode < this.end; episode++) {
      const place = episode - this.start;
      pen.setTransform(scale, 0, 0, scale, (place % this.columns) * scale, Math.floor(place / this.columns) * scale);
      this.drawCell(pen, colour, episode);
    }
  }

  /** Draws in a unit square. */
  drawCell(pen, colour, episode) {
    const { episodes } = this;
    const mark = episodes.mark(episode);
    const flipped = mark === "regressed" || mark === "improved";
    const problem = episodes.has("problem", episode);
    const ground = problem ? "problem" : mark;
    pen.fillStyle = colour(`cell-${ground}`);
    pen.beginPath();
    pen.roundRect(0.07, 0.07, 0.86, 0.86, 0.16);
    pen.fill();
    pen.fillStyle = pen.strokeStyle = colour(`on-${ground}`);
    pen.lineWidth = 0.09;
    if (mark === "regressed") pen.fill(new Path2D("M.28 .33H.72L.5 .72Z"));
    if (mark === "improved") pen.fill(new Path2D("M.28 .67H.72L.5 .28Z"));
    if (!flipped && problem) pen.stroke(new Path2D("M.5 .25V.57M.5 .65V.75"));
    if (mark === "failed" && !problem) pen.stroke(new Path2D("M.33 .33L.67 .67M.67 .33L.33 .67"));
    if (episode === episodes.selected) {
      pen.strokeStyle = colour("ink");
      pen.lineWidth = 0.11;
      pen.beginPath();
      pen.roundRect(0.055, 0.055, 0.89, 0.89, 0.18);
      pen.stroke();
    }
    if (episodes.has("recorded", episode)) {
      pen.fillStyle = colour("ink");
      pen.strokeStyle = colour("card");
      pen.lineWidth = 0.06;
      pen.beginPath();
      pen.arc(0.82, 0.18, 0.15, 0, 2 * Math.PI);
      pen.fill();
      pen.stroke();
    }
  }

  episodeUnder(event) {
    const [column, row] = [event.offsetX, event.offsetY].map((offset) => Math.floor(offset / this.cell));
    const episode = this.start + row * this.columns + column;
    return column < this.columns && episode >= this.start && episode < this.end ? episode : null;
  }

  choose(episode) {
    if (episode !== null) this.episodes.select(episode);
  }

  describe(episode) {
    const { episodes } = this;
    this.canvas.title = episode === null ? "" : `Episode ${episode}: ${episodes.title(episodes.mark(episode))}`;
  }

  press(event) {
    const { selected, length } = this.episodes;
    const page = this.columns * GRID_ROWS;
    const target = {
      ArrowLeft: selected - 1,
      ArrowRight: selected + 1,
      ArrowUp: selected - this.columns,
      ArrowDown: selected + this.columns,
      PageUp: selected - page,
      PageDown: selected + page,
      Home: 0,
      End: length - 1,
    }[event.key];
    if (target === undefined || event.altKey || event.metaKey) return;
    event.preventDefault();
    if (target >= 0 && target < length) this.episodes.select(target);
  }
}
