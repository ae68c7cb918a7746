// A clip's signals, actions and reward over time, with both sides on the same axes.

// How many plots of each kind are shown before the rest are folded away.
const PLOTS_SHOWN = { signal: 4, action: 3, reward: 1 };

/** The position of the last of the sorted `steps` that is not after `step`, or -1. */
function latest(steps, step) {
  return steps.findLastIndex((each) => each <= step);
}

class Plot {
  /** Each line is { role, steps, values, end, failures }. */
  constructor(kind, name, lines, lastStep, seek) {
    this.lines = lines;
    this.readouts = lines.map((line) => element("span", { class: line.role }));
    const values = lines.flatMap((line) => line.values).filter((value) => value !== null);
    const low = values.reduce((a, b) => Math.min(a, b), Infinity);
    const high = values.reduce((a, b) => Math.max(a, b), -Infinity);
    this.x = (step) => ((100 * step) / lastStep).toFixed(2);
    const y = (value) => (high > low ? 94 - (88 * (value - low)) / (high - low) : 50).toFixed(2);
    const path = (line) => {
      const pieces = line.values.map((value, i) => {
        if (value === null) return "";
        const point = `${this.x(line.steps[i])} ${y(value)}`;
        // "h0" leaves a dot where a value has no neighbour.
        return i === 0 || line.values[i - 1] === null ? `M${point}h0` : `L${point}`;
      });
      return svgElement("path", { class: line.role, d: pieces.join("") });
    };
    const marks = lines.flatMap(({ role, failures }) =>
      failures.map(([step]) => {
        return svgElement("line", { class: `failure ${role}`, x1: this.x(step), x2: this.x(step), y1: 0, y2: 100 });
      }),
    );
    this.cursor = svgElement("line", { class: "cursor", y1: 0, y2: 100 });
    const scrub = (event) => {
      const box = event.currentTarget.getBoundingClientRect();
      if (event.buttons === 1) seek(Math.round(((event.clientX - box.left) / box.width) * lastStep));
    };
    const chart = svgElement(
      "svg",
      {
        viewBox: "0 0 100 100",
        preserveAspectRatio: "none",
        "aria-hidden": true,
        pointerdown: scrub,
        pointermove: scrub,
      },
      low < 0 && high > 0 && svgElement("line", { class: "zero", x1: 0, x2: 100, y1: y(0), y2: y(0) }),
      marks,
      lines.map(path).reverse(),
      this.cursor,
    );
    const title = element("b", {}, name, !name.startsWith(kind) && element("small", {}, ` ${kind}`));
    const range = values.length === 0 ? "no values" : high > low ? `${low} to ${high}` : `always ${low}`;
    this.node = element(
      "figure",
      { class: "plot" },
      element("figcaption", {}, title, this.readouts),
      chart,
      element("small", {}, range),
    );
  }

  show(step) {
    this.cursor.setAttribute("x1", this.x(step));
    this.cursor.setAttribute("x2", this.x(step));
    this.lines.forEach((line, i) => {
      this.readouts[i].textContent = line.values[latest(line.steps, step)] ?? "–";
      this.readouts[i].classList.toggle("ended", step > line.end);
    });
  }
}

class Plots {
  /** `recordings` all have clips. */
  constructor(recordings, lastStep, seek) {
    const [shown, folded] = [[], []];
    for (const [kind, limit] of Object.entries(PLOTS_SHOWN)) {
      const linesByName = new Map();
      for (const { role, clip } of recordings) {
        for (const [name, values] of clip.series[kind]) {
          const line = { role, values, steps: clip.sampledSteps, end: clip.steps, failures: clip.failures };
          linesByName.set(name, [...(linesByName.get(name) ?? []), line]);
        }
      }
      const plots = [...linesByName].map(([name, lines]) => new Plot(kind, name, lines, lastStep, seek));
      shown.push(...plots.slice(0, limit));
      folded.push(...plots.slice(limit));
    }
    this.plots = [...shown, ...folded];
    const panel = (plots) => element("div", { class: "plots" }, plots.map((plot) => plot.node));
    const summary = element("summary", {}, `More plots (${folded.length})`);
    this.node = element("div", {}, panel(shown), folded.length > 0 && element("details", {}, summary, panel(folded)));
  }

  show(step) {
    for (const plot of this.plots) plot.show(step);
  }
}
